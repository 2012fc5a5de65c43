"""Rooted collectives, those with a block for each rank, and the bit ops, against NumPy."""

import numpy as np
import pytest

import libddp

# Ranks, and how many of them share a host. Hosts talk over loopback.
LAYOUTS = [(1, 1), (3, 3), (3, 1), (3, 2), (4, 2)]
UNTOUCHED = 99
UFUNCS = {
    "sum": np.add,
    "max": np.maximum,
    "bit_and": np.bitwise_and,
    "bit_or": np.bitwise_or,
    "bit_xor": np.bitwise_xor,
    "logical_and": np.logical_and,
    "logical_or": np.logical_or,
    "logical_xor": np.logical_xor,
}


@pytest.fixture(params=LAYOUTS, ids="{0[0]} ranks, {0[1]} a host".format)
def on_every_layout(request, run_ranks):
    size, host_ranks = request.param
    return lambda function: run_ranks(size, function, env={"LIBDDP_HOST_RANKS": host_ranks})


def ways_to_call(comm):
    def blocking(name, *arguments, **options):
        assert getattr(comm, name)(*arguments, **options) is None

    def asynchronous(name, *arguments, **options):
        assert getattr(comm, name)(*arguments, async_op=True, **options).wait()

    def in_a_group(name, *arguments, **options):
        with comm.group() as group:
            getattr(group, name)(*arguments, **options)

    return blocking, asynchronous, in_a_group


def values(random, shape, dtype):
    """Small whole numbers, whose sums are exact in any order."""
    return random.integers(0, 8, shape).astype(dtype)


def move_equal_blocks():
    comm, random = libddp.world(), np.random.default_rng(1)
    me, size = comm.rank, comm.size
    for call in ways_to_call(comm):
        for dtype, count in [("float32", 0), ("int8", 5), ("complex128", 33), ("int16", 70_001)]:
            table, root = values(random, (size, size, count), dtype), random.integers(size)
            out = np.full((size, count), UNTOUCHED, dtype)
            call("gather", table[me, 0], out if me == root else None, root)
            assert (out == (table[:, 0] if me == root else UNTOUCHED)).all()
            call("scatter", table[me] if me == root else None, out[0], root=root)
            assert np.array_equal(out[0], table[root, me])
            call("alltoall", table[me], out)
            assert np.array_equal(out, table[:, me])

            mine = table[me].copy()
            call("gather", mine[me], mine, root)
            assert np.array_equal(mine, table.diagonal().T if me == root else table[me])


def test_gather_scatter_and_alltoall(on_every_layout):
    on_every_layout(move_equal_blocks)


def reduce_equal_blocks():
    comm, random = libddp.world(), np.random.default_rng(2)
    me, size = comm.rank, comm.size
    for call in ways_to_call(comm):
        for dtype, count in [("int64", 0), ("float16", 7), ("float64", 20_001)]:
            for op in ("sum", "max"):
                table, root = values(random, (size, size, count), dtype), random.integers(size)
                expected = UFUNCS[op].reduce(table)
                mine, out = table[me].copy(), np.full((size, count), UNTOUCHED, dtype)
                call("reduce", mine, op, root, out=out)
                assert (out == (expected if me == root else UNTOUCHED)).all()
                call("reduce_scatter", mine, out[0], op)
                assert np.array_equal(out[0], expected[me])
                assert np.array_equal(mine, table[me])

                mine.flags.writeable = me == root
                call("reduce", mine, op=op, root=root)
                assert np.array_equal(mine, expected if me == root else table[me])
                mine = table[me].copy()
                call("reduce_scatter", mine, mine[me], op)
                assert np.array_equal(mine[me], expected[me])


def test_reduce_and_reduce_scatter(on_every_layout):
    on_every_layout(reduce_equal_blocks)


def lay_out(blocks, with_gaps):
    """A buffer that holds the blocks, and its offsets: in reverse and with gaps, or None."""
    if not with_gaps:
        return np.concatenate(blocks), None
    gap = np.full(3, UNTOUCHED, blocks[0].dtype)
    offsets = [sum(len(later) + 3 for later in blocks[i + 1 :]) for i in range(len(blocks))]
    return np.concatenate([part for block in blocks[::-1] for part in (block, gap)]), offsets


def use_unequal_blocks():
    comm, random = libddp.world(), np.random.default_rng(3)
    me, size = comm.rank, comm.size
    cases = [("int32", 3, False), ("complex64", 9, True), ("float64", 9000, True), ("u2", 9, False)]
    for call in ways_to_call(comm):
        for dtype, most, with_gaps in cases:
            counts, root = random.integers(0, most, (size, size)), random.integers(size)
            sent = [[values(random, count, dtype) for count in row] for row in counts]
            array, offsets = lay_out(sent[me], with_gaps)

            expected, out_offsets = lay_out([row[me] for row in sent], with_gaps)
            out = np.full_like(expected, UNTOUCHED)
            places = {"offsets": offsets, "out_offsets": out_offsets}
            call("alltoallv", array, out, counts[me], counts[:, me].tolist(), **places)
            assert np.array_equal(out, expected)

            out = np.full_like(expected, UNTOUCHED)
            place = (out, counts[:, me]) if me == root else (None, None)
            call("gatherv", sent[me][root], *place, root, offsets=out_offsets)
            assert me != root or np.array_equal(out, expected)

            out = np.full_like(sent[root][me], UNTOUCHED)
            source, shares = (array, counts[me]) if me == root else (None, None)
            call("scatterv", source, out, shares, root, offsets=offsets)
            assert np.array_equal(out, sent[root][me])

            expected, offsets = lay_out(sent[0], with_gaps)
            out = np.full_like(expected, UNTOUCHED)
            call("allgatherv", sent[0][me], out, counts[0], offsets=offsets)
            assert np.array_equal(out, expected)

            if dtype in ("int32", "float64"):
                out = np.full_like(sent[0][me], UNTOUCHED)
                call("reduce_scatterv", expected * (me + 1), out, counts[0], offsets=offsets)
                assert np.array_equal(out, sent[0][me] * sum(range(size + 1)))


def test_forms_with_counts(on_every_layout):
    on_every_layout(use_unequal_blocks)


def combine_bits():
    comm, random = libddp.world(), np.random.default_rng(4)
    for op in list(UFUNCS)[2:]:
        others = ["int16", "uint32", "uint64"] if op.startswith("bit") else []
        for dtype in ["bool", "int8", "uint8", "int32", "int64", *others]:
            shape = (comm.size, 1001)
            table = (random.integers(2**63, size=shape) * random.integers(0, 2, shape)).astype(
                dtype
            )
            mine = table[comm.rank].copy()
            comm.allreduce(mine, op)
            assert mine.tobytes() == UFUNCS[op].reduce(table).astype(dtype).tobytes(), (op, dtype)


def test_bitwise_and_logical_ops(on_every_layout):
    on_every_layout(combine_bits)


BAD_CALLS = {
    "out has 3 elements, so array must have 6, but it has 4": ("reduce_scatter", 4, 3),
    "3 elements, which 2 ranks cannot share equally": ("alltoall", 3, 3),
    "array has 4 elements, so out must have 4, but it has 6": ("alltoall", 4, 6),
    r"counts is \[4\]. Pass a sequence": ("allgatherv", 2, 4, [4]),
    "counts is None": ("allgatherv", 2, 4, None),
    r"counts\[1\] is -2": ("allgatherv", 2, 4, [2, -2]),
    r"counts\[0\] is 2.0": ("allgatherv", 2, 4, [2.0, 2]),
    r"is 2, but this rank's array has 1": ("allgatherv", 1, 4, [2, 2]),
    r"is 2, but this rank's out has 1": ("reduce_scatterv", 4, 1, [2, 2]),
    "out has 5 elements, but counts add up to 4": ("allgatherv", 2, 5, [2, 2]),
    "rank 1's block ends at 5. Check out_counts": ("alltoallv", 4, 4, [2, 2], [2, 3]),
    f"rank 0's block ends at {2**63 - 1}": ("alltoallv", 4, 4, [2**63 - 1] * 2, [2, 2]),
}


def refuse_bad_blocks():
    comm = libddp.world()
    for message, (name, length, out_length, *counts) in BAD_CALLS.items():
        with pytest.raises(libddp.ArgumentError, match=message):
            getattr(comm, name)(np.ones(length), np.ones(out_length), *counts)
    two, four = np.ones(2), np.ones(4)
    for message, call in {
        "block ends at 5.*offsets": lambda: comm.allgatherv(two, four, [2, 2], offsets=[0, 3]),
        "overlap": lambda: comm.allgatherv(two, four, [2, 2], offsets=[0, 1]),
        "out is None, but the root needs it": lambda: comm.gather(two, root=comm.rank),
        "array is None, but the root needs it": lambda: comm.scatter(None, two, comm.rank),
        "root": lambda: comm.gatherv(two, four, [2, 2], root=2),
        "bit_or": lambda: comm.allreduce(two, "bit_or"),
        "holds int16": lambda: comm.reduce(np.ones(2, "int16"), "logical_or"),
    }.items():
        with pytest.raises(libddp.ArgumentError, match=message):
            call()
    comm.reduce_scatter(four, two)
    assert two.tolist() == [2, 2]


def test_bad_lengths_and_counts_are_refused(run_ranks):
    run_ranks(2, refuse_bad_blocks)


def forget_the_roots_out():
    comm = libddp.world()
    if comm.rank == 0:
        with pytest.raises(libddp.ArgumentError):
            comm.gather(np.ones(2))
    with pytest.raises(libddp.MismatchError, match="the root needs it"):
        comm.gather(np.ones(2), np.ones(4))
        comm.barrier()


@pytest.mark.parametrize("host_ranks", [1, 2])
def test_a_refusal_on_the_root_reaches_the_others(run_ranks, host_ranks):
    run_ranks(2, forget_the_roots_out, env={"LIBDDP_HOST_RANKS": host_ranks})
