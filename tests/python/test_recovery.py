"""Shrinking, stopping together, rank 0 first, drift, and the end of a multiprocessing child."""

import os
import signal
import time

import numpy as np
import pytest
from binding_support import run_python
from shared_support import eventually

import libddp


def shrinking():
    comm = libddp.world()
    comm.stop_on_signal(signal.SIGUSR1)
    if comm.rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    if comm.rank == 1:
        comm.request_stop()
    with pytest.raises(libddp.PeerLostError):
        comm.barrier()
    shrunk, furthest = comm.shrink(progress=min(comm.rank, 2))
    assert shrunk is libddp.world() is comm.successor
    with pytest.raises(libddp.StateError, match="shrunk before"):
        comm.shrink()
    comm.close()
    assert [shrunk.should_stop(), shrunk.should_stop()] == [True, False]
    if shrunk.rank == 2:
        signal.raise_signal(signal.SIGUSR1)
    assert shrunk.should_stop()
    return shrunk.rank, furthest, [shrunk.job_rank(rank) for rank in range(shrunk.size)]


def test_the_default_communicator_and_stop_requests_follow_a_shrink(run_ranks):
    assert run_ranks(4, shrinking, killed=[0])[1:] == [(rank, 1, [1, 2, 3]) for rank in range(3)]


def shrinking_late():
    comm, side = libddp.Communicator(), libddp.Communicator()
    if comm.rank < 2:
        size = comm.shrink(timeout=2).comm.size
        side.barrier()
        return size
    side.barrier()
    with pytest.raises(libddp.ExcludedError):
        comm.shrink(timeout=2)


def test_a_rank_that_was_left_out_is_told_so(run_ranks):
    assert run_ranks(3, shrinking_late) == [2, 2, None]


def signalled_in_a_call():
    comm = libddp.world()
    comm.stop_on_signal()
    pid = np.array([os.getpid()])
    comm.broadcast(pid, 1)
    if comm.rank == 0:
        time.sleep(0.2)
        os.kill(int(pid[0]), signal.SIGTERM)
        time.sleep(0.2)
    values = np.ones(3)
    comm.allreduce(values)
    with libddp.Buckets(comm) as buckets:
        buckets.commit()
        results = []
        for _ in range(2):
            buckets.begin()
            buckets.finish()
            results.append((buckets.result().should_stop, buckets.result().stop_rank))
    return list(values), results


def test_a_stop_signal_leaves_a_blocking_call_alone(run_ranks):
    assert run_ranks(2, signalled_in_a_call) == [([2, 2, 2], [(True, 1), (False, None)])] * 2


def test_stop_signals_act_as_before_in_a_terminated_child_and_after_close():
    ended = run_python("""
        import multiprocessing, signal, time, libddp
        libddp.world().stop_on_signal()
        context = multiprocessing.get_context("fork")
        started = context.Event()
        def work():
            signal.raise_signal(signal.SIGUSR1)
            started.set()
            for _ in range(500):
                time.sleep(0.1)
        child = context.Process(target=work)
        child.start()
        started.wait(30)
        child.terminate()
        child.join()
        print(child.exitcode, libddp.world().should_stop(), flush=True)
        libddp.world().close()
        signal.raise_signal(signal.SIGUSR1)
    """)
    assert (ended.stdout, ended.returncode) == ("-15 False\n", -signal.SIGUSR1)


@pytest.mark.parametrize("number", [signal.SIGKILL, 0, "SIGTERM"])
def test_a_signal_that_cannot_be_caught_is_refused(number):
    with libddp.Communicator() as comm, pytest.raises(libddp.ArgumentError, match="no signal"):
        comm.stop_on_signal(number)


def preparing(path, outcome):
    comm = libddp.world()
    try:
        with comm.rank_zero_first():
            if comm.rank == 0:
                time.sleep(3 if outcome == "slow" else 0)
                if outcome == "raises":
                    raise OSError("the disk is full")
                if outcome == "dies":
                    os.kill(os.getpid(), signal.SIGKILL)
                path.write_text("data")
            return path.read_text()
    except (OSError, libddp.Error) as error:
        return type(error), str(error)


def test_rank_0_may_prepare_data_for_longer_than_the_timeout(run_ranks, tmp_path):
    env = {"LIBDDP_TIMEOUT": 2}
    assert run_ranks(3, preparing, tmp_path / "data", "slow", env=env) == ["data"] * 3


def test_the_wait_for_rank_0_ends_with_its_error_or_its_death(run_ranks, tmp_path):
    first, second = run_ranks(2, preparing, tmp_path / "data", "raises")
    assert first == (OSError, "the disk is full")
    assert second[0] is libddp.AbortedError and "OSError: the disk is full" in second[1]
    _, second = run_ranks(2, preparing, tmp_path / "data", "dies", killed=[0])
    assert second[0] is libddp.PeerLostError


def drifting():
    comm = libddp.world()
    parameters = {"same": np.arange(5.0), "odd": np.full(3, comm.rank == 2)}
    comm.check_replicas({"same": parameters["same"]})
    with pytest.raises(libddp.ArgumentError, match="dict of arrays"):
        comm.check_replicas(1)
    with pytest.raises(libddp.MismatchError, match=r'"odd"\) has other values on rank 2'):
        comm.check_replicas(parameters)

    with libddp.Buckets(comm) as buckets:
        for name in parameters:
            buckets.declare(name, 3, "float32")
        buckets.commit()
        with pytest.raises(libddp.ArgumentError):
            buckets.watch(2, None)
        for index, values in enumerate(parameters.values()):
            buckets.watch(index, values.copy())  # which the set keeps alive
        assert buckets.next_watched() == 0
        buckets.begin()
        buckets.finish()
        assert buckets.next_watched() == 1
        with pytest.raises(libddp.MismatchError, match=r'"odd"\) has other values on rank 2'):
            buckets.begin()
            buckets.finish()


def test_drift_names_the_rank_and_the_tensor(run_ranks):
    run_ranks(3, drifting)


def with_tokens(tokens, timeout):
    try:
        return libddp.Communicator(token=tokens[int(os.environ["RANK"])], timeout=timeout).size
    except libddp.Error:
        return None


def test_ranks_need_the_same_token(run_ranks):
    assert run_ranks(2, with_tokens, ["sesame", "sesame"], 60) == [2, 2]
    assert run_ranks(2, with_tokens, ["sesame", "barley"], 1) == [None, None]


def without_rank_2():
    with pytest.raises(libddp.TimeoutError) as caught:
        libddp.world()
    return str(caught.value)


def test_the_timeout_lists_a_rank_that_never_starts(run_ranks):
    env = {"WORLD_SIZE": 3, "LOCAL_WORLD_SIZE": 3, "LIBDDP_TIMEOUT": 2}
    assert any("ank 2" in message for message in run_ranks(2, without_rank_2, env=env))


def joining_in_a_child():
    import multiprocessing

    def be_rank(results):
        comm = libddp.world()
        pid = np.array([os.getpid()])
        comm.broadcast(pid, 2)
        if comm.rank < 2:
            eventually(lambda: not os.path.exists(f"/proc/{pid[0]}"))
            time.sleep(0.3)
            comm.send(pid, 1) if comm.rank == 0 else comm.recv(pid, 0)
        results.put(comm.failure())

    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    child = context.Process(target=be_rank, args=(results,))
    child.start()
    child.join()
    assert child.exitcode == 0
    return results.get()


def test_the_end_of_a_multiprocessing_child_is_no_crash(run_ranks):
    assert run_ranks(3, joining_in_a_child) == [None] * 3
