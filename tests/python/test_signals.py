"""Ctrl-C and other signals during waits."""

import contextlib
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest
from shared_support import eventually

import libddp


def when_blocked(action):
    """Runs the action on another thread once this one is in a call that has released the GIL."""
    sys.setswitchinterval(100)
    armed = threading.Lock()
    armed.acquire()
    threading.Thread(target=lambda: (armed.acquire(), time.sleep(0.05), action())).start()
    armed.release()


def signal_when_blocked(handler):
    signal.signal(signal.SIGINT, handler)
    when_blocked(lambda: os.kill(os.getpid(), signal.SIGINT))


def interrupt_a_blocking_call(name):
    comm, side = libddp.Communicator(), libddp.Communicator()
    buckets = libddp.Buckets(comm)
    if name == "finish":
        buckets.commit()
        buckets.begin()
    side.barrier()
    call = {
        "allreduce": lambda: comm.allreduce(np.ones(3)),
        "barrier": comm.barrier,
        "commit": buckets.commit,
        "finish": buckets.finish,
    }[name]
    if comm.rank == 0:
        with pytest.raises(KeyboardInterrupt):
            signal_when_blocked(signal.default_int_handler)
            call()
    side.barrier()
    with pytest.raises(libddp.InterruptedError):
        call()


@pytest.mark.parametrize("name", ["allreduce", "barrier", "commit", "finish"])
def test_ctrl_c_ends_a_blocking_call_on_every_rank(run_ranks, name):
    run_ranks(2, interrupt_a_blocking_call, name, timeout=60)


def interrupt_what_only_one_rank_calls(name):
    parent = libddp.Communicator()
    comm, out = parent.split(0), np.ones(3)
    side = parent.split(0)
    del parent

    def receive_in_a_group():
        with comm.group() as group:
            group.recv(out)

    call = {
        "recv": lambda: comm.recv(out),
        "group": receive_in_a_group,
        "split": lambda: comm.split(0),
        "subset": lambda: comm.subset([0, 1]),
    }[name]
    if comm.rank == 0:
        with pytest.raises(KeyboardInterrupt):
            signal_when_blocked(signal.default_int_handler)
            call()
    side.barrier()


@pytest.mark.parametrize("name", ["recv", "group", "split", "subset"])
@pytest.mark.parametrize("host_ranks", [1, 2])
def test_ctrl_c_gets_through_on_a_derived_communicator(run_ranks, name, host_ranks):
    variables = {"LIBDDP_HOST_RANKS": host_ranks}
    run_ranks(2, interrupt_what_only_one_rank_calls, name, env=variables, timeout=60)


def interrupt_joining(rank, through_store):
    place = {"store": {}} if through_store else {}
    with pytest.raises(SystemExit, match="from the handler"):
        signal_when_blocked(lambda *_: sys.exit("from the handler"))
        libddp.Communicator(rank=rank, size=2, **place)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("through_store", [False, True])
def test_the_handlers_exception_ends_joining(run_ranks, rank, through_store):
    run_ranks(1, interrupt_joining, rank, through_store, timeout=60)


def interrupt_a_work_wait():
    comm, side = libddp.Communicator(), libddp.Communicator()
    values = np.ones(3)
    if comm.rank == 1:
        side.barrier()
    work = comm.allreduce(values, async_op=True)
    if comm.rank == 0:
        with pytest.raises(KeyboardInterrupt):
            signal_when_blocked(signal.default_int_handler)
            work.wait()
        signal_when_blocked(lambda *_: side.barrier())
    assert work.wait()
    return values.tolist()


def test_an_interrupted_work_wait_harms_nothing(run_ranks):
    assert run_ranks(2, interrupt_a_work_wait, timeout=60) == [[2, 2, 2]] * 2


def return_from_the_handler(flag):
    comm = libddp.world()
    litter = [comm.alloc(100), libddp.Buckets(comm), libddp.Communicator()]
    litter.append(comm.barrier(async_op=True))

    def handler(*_):
        litter.clear()
        with pytest.raises(libddp.StateError, match="signal handler"):
            comm.barrier()
        flag.touch()

    if comm.rank == 0:
        signal_when_blocked(handler)
    else:
        eventually(flag.exists)
    values = np.ones(3)
    comm.allreduce(values)
    return values.tolist()


def test_a_handler_that_returns_lets_the_call_go_on(run_ranks, tmp_path):
    assert run_ranks(2, return_from_the_handler, tmp_path / "flag") == [[2, 2, 2]] * 2


def end_a_call(method, caller):
    comm, side = libddp.Communicator(), libddp.Communicator()
    if comm.rank == 0:
        end = getattr(comm, method)
        with pytest.raises(libddp.AbortedError):
            signal_when_blocked(lambda *_: end()) if caller == "handler" else when_blocked(end)
            comm.allreduce(np.ones(3))
    side.barrier()
    with pytest.raises(libddp.StateError if comm.closed else libddp.AbortedError):
        comm.allreduce(np.ones(3))


@pytest.mark.parametrize("method", ["close", "abort"])
@pytest.mark.parametrize("caller", ["handler", "thread"])
def test_close_and_abort_end_a_blocking_call(run_ranks, method, caller):
    run_ranks(2, end_a_call, method, caller, timeout=60)


def close_amid_many_calls():
    sys.setswitchinterval(1e-5)
    for _ in range(30):
        comm, done = libddp.Communicator(), []

        def keep_calling(comm=comm, done=done):
            with contextlib.suppress(libddp.StateError, libddp.AbortedError):
                while True:
                    comm.allreduce(comm.alloc(64), dtype="int32", async_op=True)
                    comm.barrier()
                    done.append(False)
            done.append(True)

        threads = [threading.Thread(target=keep_calling) for _ in range(3)]
        for thread in threads:
            thread.start()
        eventually(done.__len__)
        threads.append(threading.Thread(target=comm.close))
        threads[-1].start()
        comm.close()
        for thread in threads:
            thread.join()
        assert sum(done) == 3


def test_close_races_with_other_threads(run_ranks):
    run_ranks(1, close_amid_many_calls)
