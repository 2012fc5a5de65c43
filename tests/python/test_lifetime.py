"""Closing, collection, fork and the interpreter's exit."""

import gc
import itertools
import os
import traceback

import numpy as np
import pytest
from binding_support import run_python, without_last_operations
from shared_support import eventually

import libddp


def test_use_after_close():
    with libddp.Communicator() as comm:
        buckets = libddp.Buckets(comm)
    comm.close()
    comm.abort("too late")
    assert (comm.rank, comm.size, comm.closed) == (0, 1, True)
    for call in (
        comm.barrier,
        comm.counters,
        comm.failure,
        comm.__enter__,
        buckets.commit,
        lambda: comm.alloc(1),
        lambda: comm.allreduce(np.ones(1), async_op=True),
        lambda: libddp.Buckets(comm),
    ):
        with pytest.raises(libddp.StateError, match="closed"):
            call()


def release_in_every_order():
    def resources():
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    before = resources()
    for order in itertools.permutations(range(5)):
        comm = libddp.Communicator()
        buckets = libddp.Buckets(comm, on_bucket=lambda bucket: None)
        buckets.declare("weight", 4, "float32")
        buckets.commit()
        buckets.begin()
        objects = [
            comm,
            buckets,
            buckets.gradient(0),
            comm.alloc(16),
            buckets.finish(async_op=True),
        ]
        del comm, buckets
        for index in order:
            objects[index] = None
            assert all(bytes(memory) == bytes(16) for memory in objects[2:4] if memory)
    eventually(lambda: gc.collect() >= 0 and resources() == before)


def test_release_in_any_order_leaves_nothing(run_ranks):
    run_ranks(1, release_in_every_order)


def fork_with_work_pending():
    comm, side = libddp.world(), libddp.Communicator()
    buckets = libddp.Buckets(comm)
    buckets.declare("weight", 3, "float64")
    buckets.commit()
    gradient = np.frombuffer(buckets.gradient(0))
    gradient[...] = 5
    buckets.begin()
    if comm.rank == 1:
        side.barrier()
    work = comm.barrier(async_op=True)
    child = os.fork()
    if child == 0:
        try:
            calls = [comm.barrier, comm.abort, comm.failure, work.test, work.wait, buckets.finish]
            for call in (*calls, libddp.world().barrier, lambda: work.on_complete(print)):
                with pytest.raises(libddp.ForkedError):
                    call()
            buckets.close()
            comm.close()
            assert gradient.tolist() == [5, 5, 5]
            gradient[...] = -1
            assert libddp.Communicator(rank=0, size=1).barrier(async_op=True).wait()
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    if comm.rank == 0:
        side.barrier()
    buckets.ready(0)
    buckets.finish()
    return gradient.tolist()


def test_a_forked_child_reads_gradients_and_harms_nothing(run_ranks):
    assert run_ranks(2, fork_with_work_pending) == [[5, 5, 5]] * 2


# Rank 1 takes no part, and stays until rank 0 has left.
WITH_AN_IDLE_PEER = """
import os, sys, threading, time, libddp
side, comm = libddp.Communicator(), libddp.Communicator()
if comm.rank == 1:
    try:
        side.barrier()
    except libddp.PeerLostError:
        sys.exit()
    sys.exit("rank 0 never left")

def in_daemon(call):
    def run():
        try:
            call()
        except libddp.Error:
            pass
    threading.Thread(target=run, daemon=True).start()
    time.sleep(0.1)
"""

ENDINGS = {
    "nothing closed": ("memory = comm.alloc(9); buckets = libddp.Buckets(comm)", ""),
    "work dropped": ("comm.allreduce(bytearray(99), async_op=True)", ""),
    "callback pending": (
        "comm.barrier(async_op=True).on_complete(lambda e: print(type(e).__name__))",
        "AbortedError\n",
    ),
    "daemon in a call": ("in_daemon(comm.barrier)", ""),
    "daemon in a wait": ("in_daemon(comm.barrier(async_op=True).wait)", ""),
    "daemon joining": ("in_daemon(lambda: libddp.Communicator(rank=1, size=2, store={}))", ""),
    "mid-step": (
        "alone = libddp.Communicator(rank=0, size=1)\n"
        "b = libddp.Buckets(alone, on_bucket=lambda i: time.sleep(0.1))\n"
        "b.register('w', bytearray(8), dtype='float32'); b.commit(); b.begin(); b.ready(0)",
        "",
    ),
    "forked child": (
        "work = comm.barrier(async_op=True); work.on_complete(id); memory = comm.alloc(9)\n"
        "import warnings; warnings.simplefilter('ignore')\n"
        "if os.fork(): print(os.wait()[1], comm.failure())",
        "0 None\n",
    ),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_interpreter_exits_cleanly(ddp_command, ending):
    source, output = ENDINGS[ending]
    ended = run_python(WITH_AN_IDLE_PEER + source, ddp_command, "run", "-n", "2")
    errors = without_last_operations(ended.stderr)
    assert (ended.returncode, errors, ended.stdout) == (0, "", output)


def test_an_exit_handler_that_runs_after_ours_gets_an_error():
    ended = run_python("""
        import atexit
        atexit.register(lambda: libddp.world().barrier())
        import libddp
        atexit.register(lambda: print(libddp.world().barrier()))
    """)
    assert ended.stdout == "None\n"
    assert "libddp.StateError: The interpreter is exiting" in ended.stderr
