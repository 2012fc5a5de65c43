"""Sends, receives and groups, within a host and between hosts."""

import gc
import weakref

import numpy as np
import pytest
from binding_support import is_exported
from shared_support import eventually

import libddp


@pytest.fixture(params=[1, 2, 3], ids="{} a host".format)
def on_three_ranks(request, run_ranks):
    variables = {"LIBDDP_HOST_RANKS": request.param}
    return lambda function, *args: run_ranks(3, function, *args, env=variables, timeout=60)


def payload(sender, tag, count, dtype="float64"):
    return np.random.default_rng([sender, tag]).integers(0, 100, count).astype(dtype)


def receive_by_rank_and_tag():
    comm = libddp.world()
    for dtype, count in [("float32", 0), ("int8", 3), ("complex64", 100_003)]:
        if comm.rank > 0:
            sends = [
                comm.send(payload(comm.rank, tag, count, dtype), 0, tag, async_op=True)
                for tag in (7, 8)
            ]
            assert all(send.wait() and send.messages == () for send in sends)
        else:
            out, left = np.empty(count, dtype), {(1, 7), (1, 8), (2, 7), (2, 8)}
            for source, tag in [(2, 8), (None, 8), (2, None), (None, None)]:
                message = comm.recv(out, source, tag)
                assert source in (None, message.rank) and tag in (None, message.tag)
                left.remove((message.rank, message.tag))
                assert message.size == count
                assert np.array_equal(out, payload(message.rank, message.tag, count, dtype))
        comm.barrier()


def test_a_receive_picks_by_rank_and_tag_and_says_what_it_took(on_three_ranks):
    on_three_ranks(receive_by_rank_and_tag)


def accept_fewer():
    comm = libddp.world()
    out = np.full(10, -1, "int16")
    if comm.rank == 0:
        work = comm.recv(out, allow_fewer=True, async_op=True)
        with pytest.raises(libddp.StateError, match="not completed"):
            _ = work.messages
    comm.barrier()
    if comm.rank == 2:
        comm.send(np.arange(3, dtype="int16"), dest=0, tag=5)
        comm.send(np.arange(0, dtype="int16"), 0)
    if comm.rank == 0:
        work.wait()
        assert work.messages == (libddp.Message(rank=2, tag=5, size=3),)
        assert comm.recv(out, 2, 0, allow_fewer=True) == (2, 0, 0)
        assert out.tolist() == [0, 1, 2] + [-1] * 7
    comm.barrier()


def test_fewer_elements_are_accepted_on_request(on_three_ranks):
    on_three_ranks(accept_fewer)


def send_too_few(way):
    comm, side = libddp.Communicator(), libddp.Communicator()
    out = np.zeros(1024)
    if comm.rank == 1:
        assert comm.send(np.ones(1000), 0, async_op=True)
    elif way == "dropped":
        comm.recv(out, async_op=True)
    else:
        with pytest.raises(libddp.MismatchError, match=r"1000.*1024|1024.*1000"):
            if way == "group":
                with comm.group() as group:
                    group.recv(out)
            elif way == "async":
                comm.recv(out, async_op=True).wait()
            else:
                comm.recv(out, *((1, 0) if way == "named" else ()))
    eventually(comm.failure)
    assert "1000" in comm.failure().message
    side.barrier()


@pytest.mark.parametrize("way", ["named", "any", "async", "group", "dropped"])
def test_otherwise_fewer_elements_fail_every_rank(run_ranks, way):
    run_ranks(2, send_too_few, way, timeout=60)


def refuse_sends_on_one_rank():
    comm, good = libddp.world(), np.ones(2)
    cases = {
        "dest is 2. Pass a whole number from 0 to 1": lambda: comm.send(good, 2),
        "dest is None": lambda: comm.send(good, None),
        "source is -1": lambda: comm.recv(good, -1),
        "tag is -1": lambda: comm.send(good, 1, -1, async_op=True),
        "out is read-only": lambda: comm.recv(b"text"),
        "not C-contiguous": lambda: comm.send(np.ones(4)[::2], 1),
    }
    for message, call in cases.items() if comm.rank == 0 else ():
        with pytest.raises(libddp.ArgumentError, match=message):
            call()
    if comm.rank == 0:
        with pytest.raises(libddp.ArgumentError), comm.group() as group:
            group.send(good, 2)
    comm.allreduce(good)
    assert good.tolist() == [2, 2]


def test_a_refused_send_or_receive_takes_no_place(run_ranks):
    run_ranks(2, refuse_sends_on_one_rank)


def exchange_with_everyone(async_op):
    comm, count = libddp.world(), 300_000
    received, sums = np.zeros((comm.size, count)), np.ones((20, 3), "int32")
    with comm.group(async_op=async_op) as group:
        for peer in range(comm.size):
            group.send(payload(comm.rank, peer, count), peer, tag=peer)
        for peer in reversed(range(comm.size)):
            assert group.recv(received[peer], peer) is None
        for row in sums:
            group.allreduce(row, label=f"label {len(row)}")
        group.barrier()
        assert not received.any()
    assert group.work.wait() if async_op else group.work.test()
    assert group.work.messages == tuple((peer, comm.rank, count) for peer in (2, 1, 0))
    assert all(np.array_equal(received[peer], payload(peer, comm.rank, count)) for peer in range(3))
    assert (sums == 3).all()


@pytest.mark.parametrize("async_op", [False, True])
def test_a_group_cannot_deadlock_on_order(on_three_ranks, async_op):
    on_three_ranks(exchange_with_everyone, async_op)


def drop_a_pending_group():
    comm = libddp.world()
    text, array = bytearray(5), np.arange(1000.0)
    alive = weakref.ref(array)
    if comm.rank == 0:
        with comm.group(async_op=True) as group:
            group.recv(text, 1)
            group.send(array, 1)
        del group, array
        gc.collect()
        assert is_exported(text) and alive() is not None
    comm.barrier()
    if comm.rank == 0:
        eventually(lambda: not is_exported(text) and alive() is None)
        assert text == b"hello"
    else:
        comm.send(b"hello", 0)
        comm.recv(out := np.zeros(1000))
        assert np.array_equal(out, array)
    comm.barrier()


def test_a_group_keeps_its_arrays_until_it_completes(run_ranks):
    run_ranks(2, drop_a_pending_group)


def spoil(comm, how, data):
    error, message = (KeyError, "own") if how == "raise" else (libddp.ArgumentError, "root")
    with pytest.raises(error, match=message), comm.group() as group:
        group.allreduce(data)
        if how == "raise":
            raise KeyError("the program's own")
        elif how == "library":
            group.broadcast(bytearray(1), root=2)
        else:
            with pytest.raises(libddp.ArgumentError):
                group.broadcast(bytearray(1), root="first")
    with pytest.raises(libddp.StateError, match="not submitted"):
        _ = group.work


def spoil_groups(how):
    comm, data = libddp.world(), bytearray([1])
    spoil(comm, how, data)
    assert data == bytes([1]) and not is_exported(data)
    comm.allreduce(data)
    assert data == bytes([2])
    if comm.rank == 1:
        spoil(comm, how, data)
    with pytest.raises(libddp.MismatchError, match=r"own|root"):
        comm.allreduce(data)


@pytest.mark.parametrize("how", ["raise", "binding", "library"])
def test_a_spoiled_group_submits_nothing_but_keeps_its_place(run_ranks, how):
    run_ranks(2, spoil_groups, how)


def test_a_group_takes_calls_only_inside_its_one_block():
    with libddp.Communicator() as comm:
        group = comm.group()
        with pytest.raises(libddp.StateError, match=r"with comm\.group"):
            group.barrier()
        with group:
            pass
        assert group.work.test() and group.work.messages == ()
        for call in (group.barrier, group.__enter__):
            with pytest.raises(libddp.StateError, match=r"with comm\.group"):
                call()
        with pytest.raises(TypeError, match="no argument 'async_op'"), comm.group() as group:
            group.barrier(async_op=True)
        with pytest.raises(libddp.StateError, match="closed"), comm.group() as group:
            group.barrier()
            comm.close()
