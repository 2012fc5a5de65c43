"""A list with an array for each rank, in place of one array and its counts."""

import numpy as np
import pytest
from binding_support import is_exported

import libddp


def block(source, dest, dtype, scale):
    """Some are empty. The large ones get mappings of their own, with nothing between them."""
    return (np.arange((source + 2 * dest) % 3 * scale) % 50 + 10 * source + dest).astype(dtype)


def assert_equal(found, expected):
    assert all(np.array_equal(*pair) for pair in zip(found, expected, strict=True))


def move_lists(dtype, scale):
    comm = libddp.world()
    me, ranks = comm.rank, range(comm.size)
    incoming = [block(rank, me, dtype, scale) for rank in ranks]
    outgoing = [block(me, rank, dtype, scale) for rank in ranks]

    out = [np.zeros_like(part) for part in incoming]
    comm.alltoallv(outgoing, out, async_op=True).wait()
    assert_equal(out, incoming)

    shares = [block(rank, 1, dtype, scale) for rank in ranks]
    out = [np.zeros_like(part) for part in shares]
    out[me][:] = shares[me]
    comm.allgatherv(out[me], out)
    assert_equal(out, shares)

    out = [np.zeros_like(part) for part in shares]
    comm.gatherv(shares[me], out, root=1)
    assert_equal(out, shares if me == 1 else [0 * part for part in shares])

    own = np.zeros_like(shares[me])
    comm.scatterv(shares if me == 0 else None, own)
    assert_equal([own], [shares[me]])

    if dtype != "int16":
        comm.reduce_scatterv([part + me for part in shares], own)
        assert_equal([own], [shares[me] * comm.size + sum(ranks)])


@pytest.mark.parametrize("per_host", [None, 2])
@pytest.mark.parametrize(("dtype", "scale"), [("float64", 300_001), ("int16", 5)])
def test_lists_give_the_blocks(run_ranks, dtype, scale, per_host):
    run_ranks(3, move_lists, dtype, scale, env={"LIBDDP_HOST_RANKS": per_host})


def refuse_lists():
    comm = libddp.world()
    own, raw = np.zeros(2, np.int32), bytearray(17)
    askew = [np.frombuffer(raw, np.int32, 2, offset) for offset in (0, 9)]
    for out, options, message in [
        ([own.copy()], {}, "one array for each of the 2 ranks"),
        ([own.copy(), np.zeros(2)], {}, r"out\[1\] holds float64 but the first holds int32"),
        ([own.copy(), None], {}, r"out\[1\] is of"),
        ([own.copy(), own.copy()], {"counts": [2, 2]}, "Leave out counts"),
        ([own.copy()] * 2, {}, "two blocks of out overlap"),
        (askew, {}, "not all aligned"),
    ]:
        with pytest.raises(libddp.ArgumentError, match=message):
            comm.allgatherv(own, out, **options)
    out = [bytearray(1), bytearray(1)]
    comm.allgatherv(bytes([comm.rank]), out)
    assert out == [b"\0", b"\1"]
    assert not any(map(is_exported, out))


def test_unfit_lists_are_refused(run_ranks):
    run_ranks(2, refuse_lists)
