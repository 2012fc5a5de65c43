"""torch.ops.libddp, against the same functions written for one process."""

import pytest
import torch
import torch.distributed as dist
from backend_support import assert_close, communicator, start

import libddp.torch

ops = torch.ops.libddp
FOLDS = {
    "sum": torch.sum,
    "avg": torch.mean,
    "prod": torch.prod,
    "min": torch.amin,
    "max": torch.amax,
}
ROOT = 1


def only_root(result, rank):
    return result * (rank == ROOT)


def cases():
    """An operator, its options, and rank r's result from the stack of all ranks' tensors."""
    for op, fold in FOLDS.items():
        yield ops.all_reduce, (op,), lambda x, r, fold=fold: fold(x, 0)
        yield ops.reduce, (op, ROOT), lambda x, r, fold=fold: only_root(fold(x, 0), r)
        yield ops.reduce_scatter, (op,), lambda x, r, fold=fold: fold(x, 0).chunk(len(x))[r]
    yield ops.broadcast, (ROOT,), lambda x, r: x[ROOT]
    yield ops.all_gather, (), lambda x, r: x.flatten(0, 1)
    yield ops.gather, (ROOT,), lambda x, r: only_root(x.flatten(0, 1), r)
    yield ops.scatter, (ROOT,), lambda x, r: x[ROOT].chunk(len(x))[r]
    yield ops.all_to_all, (), lambda x, r: x.chunk(len(x), 1)[r].flatten(0, 1)


def loss_on(rank, result):
    return (result + rank).sin().sum()


def check_values_and_gradients(rank, size, *group, compiler=None):
    torch.manual_seed(0)
    for operator, options, oracle in cases():
        # Whole numbers, so that there are ties and zeros.
        stack = torch.randint(-1, 3, (size, 2 * size, 3)).double().requires_grad_()
        own = stack[rank].detach().t().contiguous().t().requires_grad_()

        def function(tensor, operator=operator, options=options):
            return operator(tensor, *options, *group)

        if compiler:
            torch.compiler.reset()
            function = torch.compile(function, backend=compiler, fullgraph=True)
        result = function(own)
        assert_close(result, oracle(stack, rank))
        loss_on(rank, result).backward()
        sum(loss_on(r, oracle(stack, r)) for r in range(size)).backward()
        assert_close(own.grad, stack.grad[rank])


def on_a_default_group(backend):
    rank, size = start(backend)
    check_values_and_gradients(rank, size)
    pair = dist.new_group([0, 2])
    if rank != 1:
        check_values_and_gradients(rank // 2, 2, pair.group_name)
    with pytest.raises(ValueError, match="op is 'mean'"):
        ops.all_reduce(torch.ones(1), "mean")
    with pytest.raises(ValueError, match=r"3 ranks cannot share a tensor of shape \[4\]"):
        ops.reduce_scatter(torch.ones(4))
    assert ops.all_gather(torch.tensor(rank)).tolist() == [0, 1, 2]


@pytest.mark.parametrize("backend", ["ddp", "gloo"])
def test_values_and_gradients(run, backend):
    run(3, on_a_default_group, backend)


def without_a_process_group():
    world = libddp.world()
    check_values_and_gradients(world.rank, world.size)


def test_without_a_process_group_they_use_the_world(run):
    run(2, without_a_process_group)


def opcheck():
    rank, _ = start()
    torch.manual_seed(rank)
    for operator, options, _ in cases():
        if options[:1] not in [("avg",), ("min",)]:
            tensor = torch.randn(4, 3, requires_grad=True)
            results = torch.library.opcheck(operator.default, (tensor, *options))
            assert set(results.values()) == {"SUCCESS"}


@pytest.mark.slow
def test_opcheck(run_on_newest):
    run_on_newest(2, opcheck)


def compiled():
    rank, size = start()
    check_values_and_gradients(rank, size, compiler="aot_eager")

    @torch.compile(backend="aot_eager", fullgraph=True)
    def ignore_one(tensor):
        ops.broadcast(tensor)
        return ops.all_reduce(tensor) + ops.all_reduce(tensor)

    before = communicator().counters().operations
    assert ignore_one(torch.ones(1, requires_grad=True)).item() == 4
    assert communicator().counters().operations == before + 3


@pytest.mark.slow
def test_the_compiler_keeps_every_call(run):
    run(2, compiled)
