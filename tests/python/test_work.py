"""Asynchronous operations. A second communicator holds rank 1 back while rank 0 looks."""

import gc
import queue
import sys
import weakref

import numpy as np
import pytest
from binding_support import is_exported
from shared_support import eventually

import libddp


def with_a_late_peer(scenario):
    comm, side = libddp.Communicator(), libddp.Communicator()
    if comm.rank == 0:
        scenario(comm, side.barrier)
    else:
        side.barrier()
        comm.allreduce(bytearray([1, 1]))
    side.barrier()


def bounded_waits_harm_nothing(comm, let_peer_go):
    data = bytearray([1, 2])
    work = comm.allreduce(data, async_op=True)
    assert (work.test(), work.wait(0), work.wait(timeout=0.12)) == (False, False, False)
    with pytest.raises(libddp.ArgumentError, match="timeout is -1"):
        work.wait(-1)
    assert is_exported(data)
    let_peer_go()
    eventually(work.test)
    assert work.wait() is True
    assert list(data) == [2, 3]
    assert not is_exported(data)


def dropped_work_keeps_its_buffers(comm, let_peer_go):
    source, out = np.array([1, 2], "uint8"), bytearray(2)
    source_is_alive = weakref.ref(source)
    comm.allreduce(source, out=out, async_op=True)
    del source
    gc.collect()
    assert source_is_alive() is not None
    assert is_exported(out)
    let_peer_go()
    eventually(lambda: not is_exported(out))
    assert list(out) == [2, 3]
    assert source_is_alive() is None


def callbacks_run_once_in_order_despite_errors(comm, let_peer_go):
    data, seen, unraisable = bytearray([1, 2]), queue.Queue(), []
    sys.unraisablehook = lambda report: unraisable.append(report.exc_type)
    work = comm.allreduce(data, async_op=True)
    work.on_complete(lambda error: seen.put(("first", error, list(data))))
    work.on_complete(lambda error: 1 / 0)
    work.on_complete(lambda error: seen.put("third"))
    with pytest.raises(libddp.ArgumentError, match="callback is None"):
        work.on_complete(None)
    assert seen.empty()
    let_peer_go()
    assert [seen.get(), seen.get()] == [("first", None, [2, 3]), "third"]
    work.on_complete(seen.put)
    assert seen.get() is None
    assert seen.empty()
    assert unraisable == [ZeroDivisionError]


def a_cycle_through_a_callback_lives_until_completion(comm, let_peer_go):
    finished = queue.Queue()

    class Owner:
        def done(self, error):
            finished.put(self.work.test())

    owner = Owner()
    owner.work = comm.allreduce(bytearray(2), async_op=True)
    owner.work.on_complete(owner.done)
    is_alive = weakref.ref(owner)
    del owner
    gc.collect()
    let_peer_go()
    assert finished.get() is True
    eventually(lambda: gc.collect() >= 0 and is_alive() is None)


def a_callback_may_close_the_communicator(comm, let_peer_go):
    comm.allreduce(bytearray(2), async_op=True).on_complete(lambda error: comm.close())
    let_peer_go()
    eventually(lambda: comm.closed)


@pytest.mark.parametrize(
    "scenario",
    [
        bounded_waits_harm_nothing,
        dropped_work_keeps_its_buffers,
        callbacks_run_once_in_order_despite_errors,
        a_cycle_through_a_callback_lives_until_completion,
        a_callback_may_close_the_communicator,
    ],
)
def test_pending_work(run_ranks, scenario):
    run_ranks(2, with_a_late_peer, scenario, timeout=60)


def chain_collectives():
    comm, values, done = libddp.world(), np.ones(3), queue.Queue()
    comm.allreduce(values, async_op=True).on_complete(lambda _: done.put(comm.allreduce(values)))
    done.get()
    return values.tolist()


def test_a_callback_may_call_a_collective(run_ranks):
    assert run_ranks(2, chain_collectives) == [[4, 4, 4]] * 2


def fail_pending_work():
    comm, side, errors = libddp.Communicator(), libddp.Communicator(), queue.Queue()
    if comm.rank == 0:
        data = bytearray(8)
        work = comm.allreduce(data, async_op=True)
        work.on_complete(errors.put)
        comm.close()
        assert isinstance(errors.get_nowait(), libddp.AbortedError)
        assert not is_exported(data)
        for look in (work.test, work.wait):
            with pytest.raises(libddp.AbortedError):
                look()
    side.barrier()


def test_close_fails_pending_work(run_ranks):
    run_ranks(2, fail_pending_work)


def drop_everything():
    side, values = libddp.Communicator(), np.ones(3)
    comm = libddp.Communicator()
    is_alive = weakref.ref(comm)
    if side.rank == 1:
        side.barrier()
    comm.allreduce(values, async_op=True)
    del comm
    if side.rank == 0:
        side.barrier()
    eventually(lambda: is_alive() is None)
    return values.tolist()


def test_dropped_work_keeps_its_communicator(run_ranks):
    assert run_ranks(2, drop_everything) == [[2, 2, 2]] * 2


def test_calls_leak_no_references():
    values, callback = np.ones(3), lambda error: None
    with libddp.Communicator() as comm:
        watched = (values, comm, callback)
        before = [sys.getrefcount(item) for item in watched]
        for _ in range(50):
            comm.allreduce(values)
            comm.broadcast(values, async_op=True)
            comm.allgather(values, values, async_op=True).on_complete(callback)
            for async_op in (False, True):
                with pytest.raises(libddp.ArgumentError):
                    comm.allreduce(values, out=bytes(3), async_op=async_op)
        eventually(lambda: [sys.getrefcount(item) for item in watched] == before)
