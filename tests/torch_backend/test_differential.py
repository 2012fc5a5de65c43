"""Seeded random programs on "ddp" and on Gloo, with a float64 oracle as the judge.

Every rank draws every rank's inputs, so each works out its own expected result alone.
"""

import functools
import random
import warnings
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from backend_support import start
from torch.distributed import ReduceOp

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]
DTYPES = [*FLOATS, *INTEGERS, torch.bool, torch.complex64, torch.int16]
SHAPES = [(), (0,), (1,), (7,), (3, 0), (3, 5), (2, 3, 4), (1031,), (129, 67), (150_001,)]
FOLDS = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PREMUL_SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def ops_for(dtype):
    if dtype.is_complex:
        return ["SUM", "AVG"]
    if dtype.is_floating_point:
        return ["SUM", "AVG", "PREMUL_SUM", "PRODUCT", "MIN", "MAX"]
    return ["SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"]


def widen(tensor):
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.is_floating_point() else tensor.long()


class Case:
    """One operation's random choices. With equal seeds, all ranks and backends choose alike."""

    def __init__(self, seed, group, is_gloo):
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.group, self.is_gloo = group, is_gloo
        self.rank, self.size = group.rank(), group.size()
        self.ranks = range(self.size)
        self.operation = self.random.choice(OPERATIONS)
        self.dtype = self.random.choice(DTYPES)
        self.shape = self.random.choice(SHAPES)
        self.op_name = self.random.choice(ops_for(self.dtype))
        self.root = self.random.randrange(self.size)
        self.is_uneven = self.random.random() < 0.5
        self.layouts = random.Random(seed * 10 + self.rank)
        self.options = {"group": group, "async_op": self.layouts.random() < 0.5}

    def suits_gloo(self):
        name = self.operation.__name__
        if self.dtype == torch.int16 or 0 in self.shape:
            return False
        if "reduce" in name and (self.op_name == "PREMUL_SUM" or self.dtype == torch.bool):
            return False
        if self.dtype.is_complex and name not in ("all_reduce", "broadcast", "all_to_all_single"):
            return False
        # Gloo has been seen to sum where it is asked for an average.
        if "reduce" in name and name != "all_reduce" and self.op_name == "AVG":
            return False
        return not (self.is_uneven and name in ("all_gather", "reduce_scatter", "all_to_all"))

    @property
    def op(self):
        op = getattr(ReduceOp, self.op_name)
        return op(0.5 * (self.rank + 1)) if self.op_name == "PREMUL_SUM" else op

    def draw(self, shape=None):
        shape = self.shape if shape is None else shape
        if self.dtype.is_floating_point or self.dtype.is_complex:
            return torch.randn(shape, dtype=self.dtype, generator=self.generator)
        most = 2 if self.dtype == torch.bool else 120
        return torch.randint(most, shape, generator=self.generator).to(self.dtype)

    def draw_shape(self):
        return (self.random.randrange(4), *self.shape) if self.is_uneven else self.shape

    def give(self, tensor):
        """A copy in a random layout. Gloo mistakes some for contiguous, so it gets no other."""
        layout = "plain" if self.is_gloo else self.layouts.choice(["plain", "gaps", "reversed"])
        if layout == "gaps":
            return tensor.new_empty((*tensor.shape, 2))[..., 1].copy_(tensor)
        if layout == "reversed":
            order = tuple(reversed(range(tensor.dim())))
            return tensor.new_empty(tensor.shape[::-1]).permute(order).copy_(tensor)
        return tensor.clone()

    def blank(self, shape):
        return self.give(torch.ones(shape, dtype=self.dtype))

    def fold(self, tensors):
        operands = [widen(tensor) for tensor in tensors]
        if self.op_name == "PREMUL_SUM":
            operands = [operand * 0.5 * (rank + 1) for rank, operand in enumerate(operands)]
        total = functools.reduce(FOLDS[self.op_name], operands)
        return total / self.size if self.op_name == "AVG" else total


# Each returns its Work or None, its outputs, and what they should hold.


def all_reduce(c):
    inputs = [c.draw() for _ in c.ranks]
    own = c.give(inputs[c.rank])
    return dist.all_reduce(own, c.op, **c.options), [own], [c.fold(inputs)]


def all_reduce_coalesced(c):
    shapes = [c.shape, (3,), (2, 2)]
    inputs = [[c.draw(shape) for _ in c.ranks] for shape in shapes]
    own = [c.give(each[c.rank]) for each in inputs]
    return dist.all_reduce_coalesced(own, c.op, **c.options), own, [*map(c.fold, inputs)]


def reduce(c):
    inputs = [c.draw() for _ in c.ranks]
    own = c.give(inputs[c.rank])
    if c.dtype.is_complex:
        c.op_name = "SUM"
    work = dist.reduce(own, group_dst=c.root, op=c.op, **c.options)
    if c.rank == c.root:
        return work, [own], [c.fold(inputs)]
    return (work, [], []) if c.is_gloo else (work, [own], [inputs[c.rank]])


def broadcast(c):
    inputs = [c.draw() for _ in c.ranks]
    own = c.give(inputs[c.rank])
    return dist.broadcast(own, group_src=c.root, **c.options), [own], [inputs[c.root]]


def all_gather(c):
    inputs = [c.draw(c.draw_shape()) for _ in c.ranks]
    outputs = [c.blank(tensor.shape) for tensor in inputs]
    return dist.all_gather(outputs, c.give(inputs[c.rank]), **c.options), outputs, inputs


def all_gather_coalesced(c):
    inputs = [[c.draw(), c.draw((2,))] for _ in c.ranks]
    outputs = [[c.blank(tensor.shape) for tensor in row] for row in inputs]
    work = dist.all_gather_coalesced(outputs, [*map(c.give, inputs[c.rank])], **c.options)
    return work, [t for row in outputs for t in row], [t for row in inputs for t in row]


def all_gather_single(c):
    inputs = [c.draw((2, *c.shape)) for _ in c.ranks]
    output = c.blank((2 * c.size, *c.shape))
    work = dist.all_gather_single(output, c.give(inputs[c.rank]), **c.options)
    return work, [output], [torch.cat(inputs)]


def gather(c):
    inputs = [c.draw() for _ in c.ranks]
    outputs = [c.blank(c.shape) for _ in c.ranks if c.rank == c.root]
    work = dist.gather(c.give(inputs[c.rank]), outputs, group_dst=c.root, **c.options)
    return work, outputs, inputs[: len(outputs)]


def scatter(c):
    inputs = [c.draw() for _ in c.ranks]
    given = [c.give(tensor) for tensor in inputs if c.rank == c.root]
    output = c.blank(c.shape)
    return dist.scatter(output, given, group_src=c.root, **c.options), [output], [inputs[c.rank]]


def reduce_scatter(c):
    shapes = [c.draw_shape() for _ in c.ranks]
    inputs = [[c.draw(shape) for shape in shapes] for _ in c.ranks]
    output = c.blank(shapes[c.rank])
    work = dist.reduce_scatter(output, [*map(c.give, inputs[c.rank])], c.op, **c.options)
    return work, [output], [c.fold([row[c.rank] for row in inputs])]


def reduce_scatter_single(c):
    inputs = [c.draw((c.size, *c.shape)) for _ in c.ranks]
    output = c.blank((1, *c.shape))
    work = dist.reduce_scatter_single(output, c.give(inputs[c.rank]), c.op, **c.options)
    return work, [output], [c.fold(inputs)[c.rank, None]]


def all_to_all(c):
    inputs = [[c.draw(c.draw_shape()) for _ in c.ranks] for _ in c.ranks]
    expected = [row[c.rank] for row in inputs]
    outputs = [c.blank(tensor.shape) for tensor in expected]
    return dist.all_to_all(outputs, [*map(c.give, inputs[c.rank])], **c.options), outputs, expected


def all_to_all_single(c):
    rows = [[c.random.randrange(3) if c.is_uneven else 1 for _ in c.ranks] for _ in c.ranks]
    inputs = [[c.draw((count, *c.shape)) for count in counts] for counts in rows]
    expected = torch.cat([row[c.rank] for row in inputs])
    output = c.blank(expected.shape)
    splits = ([row[c.rank] for row in rows], rows[c.rank]) if c.is_uneven else ()
    work = dist.all_to_all_single(output, c.give(torch.cat(inputs[c.rank])), *splits, **c.options)
    return work, [output], [expected]


def shift(c):
    inputs = [c.draw() for _ in c.ranks]
    distance, tag = c.random.randrange(1, c.size), c.random.randrange(3)
    source, dest, output = (
        (c.rank - distance) % c.size,
        (c.rank + distance) % c.size,
        c.blank(c.shape),
    )
    calls = [
        dist.P2POp(dist.isend, c.give(inputs[c.rank]), group_peer=dest, group=c.group, tag=tag),
        dist.P2POp(dist.irecv, output, group_peer=source, group=c.group, tag=tag),
    ]
    c.layouts.shuffle(calls)
    for work in dist.batch_isend_irecv(calls):
        work.wait()
    return None, [output], [inputs[source]]


OPERATIONS = [
    all_reduce,
    all_reduce_coalesced,
    reduce,
    broadcast,
    all_gather,
    all_gather_coalesced,
    all_gather_single,
    gather,
    scatter,
    reduce_scatter,
    reduce_scatter_single,
    all_to_all,
    all_to_all_single,
    shift,
]


def judge(case, found, expected):
    name = case.operation.__name__
    if "reduce" not in name or not (found.is_floating_point() or found.is_complex()):
        assert torch.equal(found, expected.to(found.dtype))
    else:
        rounding = torch.finfo(found.dtype).eps * case.size
        torch.testing.assert_close(widen(found), widen(expected), rtol=rounding, atol=8 * rounding)


def compare(seed, groups, case, work, outputs, expected):
    if work is not None:
        work.wait()
    for pair in zip(outputs, expected, strict=True):
        judge(case, *pair)
    if not case.suits_gloo():
        return False
    twin = Case(seed, groups["gloo"], is_gloo=True)
    twin.options["async_op"] = False
    for ours, theirs in zip(outputs, twin.operation(twin)[1], strict=False):
        judge(case, ours, theirs)
    return True


def run_program(seeds):
    warnings.simplefilter("ignore", FutureWarning)
    start()
    groups = {"ddp": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}
    compared, in_flight = Counter(), []
    for seed in seeds:
        case = Case(seed, groups["ddp"], is_gloo=False)
        in_flight.append((seed, groups, case, *case.operation(case)))
        while in_flight and (seed % 5 == 0 or seed == seeds[-1]):
            started = in_flight.pop()
            try:
                compared[started[2].operation.__name__] += compare(*started)
            except Exception as error:
                error.add_note(f"seed {started[0]}: {vars(started[2])}")
                raise
    return compared


@pytest.mark.parametrize(
    ("torch_folders", "ranks", "per_host"),
    [
        *(("newest", ranks, None) for ranks in (2, 3, 4)),
        ("newest", 3, 2),
        pytest.param("previous", 3, None, marks=pytest.mark.slow),
    ],
    indirect=["torch_folders"],
)
def test_random_programs_agree_with_gloo_and_the_oracle(run, ranks, per_host):
    first = 1000 * ranks + 500 * bool(per_host)
    seeds = range(first, first + 300)
    compared, *_ = run(ranks, run_program, seeds, env={"LIBDDP_HOST_RANKS": per_host})
    assert all(compared[operation.__name__] for operation in OPERATIONS)
