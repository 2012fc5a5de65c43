"""The ways to make a Communicator."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import libddp


def sum_of_ranks(comm):
    total = np.array([comm.rank + 1])
    with comm:
        comm.allreduce(total)
    return total.item()


def join_at_address():
    address = "127.0.0.1:" + os.environ.pop("MASTER_PORT")
    rank = 1 - int(os.environ.pop("RANK"))
    comm = libddp.Communicator(rank=rank, size=2, address=address)
    return comm.rank, sum_of_ranks(comm)


def test_explicit_rank_and_address(run_ranks):
    assert run_ranks(2, join_at_address) == [(1, 3), (0, 3)]


class StrictStore:
    def __init__(self):
        self.values = {}

    def set(self, key, value):
        self.values[key] = value

    def get(self, key):
        return bytearray(self.values[key])


@pytest.mark.parametrize("store_type", [dict, StrictStore])
def test_threads_meet_through_a_store(store_type):
    store = store_type()

    def join(rank):
        return sum_of_ranks(libddp.Communicator(rank=rank, size=3, store=store, timeout=30))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(join, [2, 1, 0])) == [6, 6, 6]


class BrokenStore:
    def set(self, key, value):
        raise ConnectionError("the store is down")

    def get(self, key):
        return "text"


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"rank": 0}, libddp.ArgumentError, "together"),
        ({"rank": 0, "size": 0}, libddp.ArgumentError, "size is 0"),
        ({"rank": 2, "size": 2, "store": {}}, libddp.ArgumentError, "rank"),
        ({"address": 5}, libddp.ArgumentError, "address is 5"),
        ({"timeout": -1}, libddp.ArgumentError, "timeout is -1"),
        ({"store": [1]}, libddp.ArgumentError, "store is of <class 'list'>"),
        ({"rank": 0, "size": 2, "store": BrokenStore()}, ConnectionError, "the store is down"),
        ({"rank": 1, "size": 2, "store": BrokenStore()}, libddp.ArgumentError, "<class 'str'>"),
        ({"rank": 0, "size": 2, "store": {}, "timeout": 0.1}, libddp.TimeoutError, "1"),
    ],
)
def test_bad_options(options, kind, message):
    with pytest.raises(kind, match=message):
        libddp.Communicator(**options)


def use_the_world():
    with ThreadPoolExecutor(4) as pool:
        (first,) = set(pool.map(lambda _: libddp.world(), range(4)))
    assert sum_of_ranks(first) == 3
    assert first.closed
    return sum_of_ranks(libddp.world())


def test_world_is_made_once_and_again_after_close(run_ranks):
    assert run_ranks(2, use_the_world) == [3, 3]
