"""Communicators from split and subset, and where ranks are."""

import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from binding_support import run_python, without_last_operations
from shared_support import eventually

import libddp


@pytest.fixture(params=[1, 2, 4], ids="{} a host".format)
def host_ranks(request):
    return request.param


def members(derived, own_rank):
    ranks = np.empty(derived.size, "int64")
    derived.allgather(np.array([own_rank]), ranks)
    assert ranks[derived.rank] == own_rank
    return ranks.tolist()


def derive_in_every_way():
    comm = libddp.Communicator()
    me = comm.rank
    halves = comm.split(me % 2, key=-me)
    assert members(halves, me) == [[2, 0], [3, 1]][me % 2]
    most = comm.split(None if me == 1 else 7)
    assert most is None if me == 1 else members(most, me) == [0, 2, 3]
    if me != 2:
        some = comm.subset(np.array([3, 0, 1]))
        assert members(some, me) == [3, 0, 1]
        assert (some.host(1) == some.host(2)) == (comm.host(0) == comm.host(1))
    comm.barrier()
    hosts = [comm.host(rank) for rank in range(comm.size)]
    assert comm.host() == hosts[me]

    comm.close()
    del comm
    assert members(halves.split(0, key=me), me) == [[0, 2], [1, 3]][me % 2]
    assert members(halves.subset([halves.rank]), me) == [me]
    return hosts


def test_split_subset_and_host(run_ranks, host_ranks):
    found = run_ranks(4, derive_in_every_way, env={"LIBDDP_HOST_RANKS": host_ranks})
    assert found == [[rank // host_ranks for rank in range(4)]] * 4


def count_network_bytes():
    comm, array = libddp.world(), np.zeros(1 << 20, "uint8")
    comm.send(array, 1) if comm.rank == 0 else comm.recv(array)
    counters = comm.counters()
    comm.barrier()
    return counters.network_bytes_sent >> 20, counters.network_bytes_received >> 20


def test_network_bytes_count_only_between_hosts(run_ranks):
    assert libddp.info().ucx
    assert run_ranks(2, count_network_bytes) == [(0, 0), (0, 0)]
    assert run_ranks(2, count_network_bytes, env={"LIBDDP_HOST_RANKS": 1}) == [(1, 0), (0, 1)]


def test_a_missing_ucx_shows():
    source = "import libddp; print(libddp.info().ucx)"
    assert run_python(source, LIBDDP_UCX_LIBRARY="/missing/libucp.so.0").stdout == "False\n"


def use_one_on_each_thread():
    comm = libddp.world()

    def sum_up(derived, factor):
        for step in range(20):
            values = np.full(100, factor * step * (comm.rank + 1))
            derived.allreduce(values)
            assert (values == factor * step * 10).all()

    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(sum_up, [comm.split(0) for _ in range(4)], range(4)))) == 4
    comm.barrier()


def test_each_thread_has_its_own_order(run_ranks, host_ranks):
    run_ranks(4, use_one_on_each_thread, env={"LIBDDP_HOST_RANKS": host_ranks})


def refuse_to_derive():
    comm = libddp.world()
    for message, call in {
        "colour is -1": lambda: comm.split(-1),
        "key is 'a'": lambda: comm.split(0, "a"),
        "rank is 2": lambda: comm.host(2),
    }.items():
        with pytest.raises(libddp.ArgumentError, match=message):
            call()
    for ranks in ([], 0, {0}, ["0"], [0, 0], [0, 2], [1], range(3)) if comm.rank == 0 else ():
        with pytest.raises(libddp.ArgumentError, match="rank"):
            comm.subset(ranks)
    comm.barrier()
    if comm.rank == 0:
        with pytest.raises(libddp.ArgumentError):
            comm.split("red")
    with pytest.raises(libddp.MismatchError, match="colour is 'red'"):
        comm.split(0)


def test_a_refused_split_keeps_its_place_and_a_refused_subset_has_none(run_ranks):
    run_ranks(2, refuse_to_derive)


def release_relatives_in_every_order():
    def resources():
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    before = resources()
    for order in itertools.permutations(range(4)):
        comm, text, called = libddp.Communicator(), bytearray(2), threading.Event()
        child = comm.split(0)
        with child.group(async_op=True) as group:
            group.recv(text)
            group.send(b"ok", 0)
        group.work.on_complete(lambda _, called=called: called.set())
        objects = [comm, child, child.subset([0]), group]
        del comm, child, group
        for index in order:
            objects[index] = None
            assert all(each.barrier(async_op=True).wait() for each in objects[:3] if each)
        assert called.wait(30) and text == b"ok"
    eventually(lambda: resources() == before)


def test_relatives_are_released_in_any_order(run_ranks):
    run_ranks(1, release_relatives_in_every_order)


@pytest.mark.parametrize("wait", ["comm.recv(out)", "comm.recv(out, async_op=True).wait()"])
def test_a_relatives_waiting_callback_does_not_hold_up_the_exit(wait):
    ended = run_python(f"""
        import contextlib, threading, libddp
        comm, out, started = libddp.Communicator(), bytearray(1), threading.Event()
        child = comm.split(0)

        def wait_for_ever(_):
            started.set()
            with contextlib.suppress(libddp.Error):
                {wait}

        comm.recv(bytearray(1), async_op=True).on_complete(wait_for_ever)
        comm.send(b"1", 0)
        started.wait()
        child.recv(bytearray(1), async_op=True).on_complete(lambda e: print(type(e).__name__))
    """)
    errors = without_last_operations(ended.stderr)
    assert (ended.returncode, errors, ended.stdout) == (0, "", "AbortedError\n")
