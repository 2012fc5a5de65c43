"""The ways to make a Communicator."""

import contextlib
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


class FileStore:
    """Has set and get, and raises KeyError."""

    def __init__(self, folder):
        self.folder = folder

    def set(self, key, value):
        draft = self.folder / str(os.getpid())
        draft.write_bytes(value)
        draft.rename(self.folder / key.encode().hex())

    def get(self, key):
        try:
            return bytearray((self.folder / key.encode().hex()).read_bytes())
        except FileNotFoundError:
            raise KeyError(key) from None


class FileMapping:
    """Behaves as a dict does."""

    def __init__(self, folder):
        self.files = FileStore(folder)

    def __setitem__(self, key, value):
        self.files.set(key, value)

    def get(self, key):
        with contextlib.suppress(KeyError):
            return self.files.get(key)


def join_through(store):
    return sum_of_ranks(libddp.Communicator(rank=int(os.environ.pop("RANK")), size=3, store=store))


@pytest.mark.parametrize("store_type", [FileStore, FileMapping])
def test_ranks_meet_through_a_store(run_ranks, tmp_path, store_type):
    env = dict.fromkeys(["MASTER_ADDR", "MASTER_PORT", "LIBDDP_JOB"])
    assert run_ranks(3, join_through, store_type(tmp_path), env=env) == [6, 6, 6]


class BrokenStore:
    def __init__(self, answer):
        self.answer = answer

    def set(self, key, value):
        raise ConnectionError("the store is down")

    def get(self, key):
        return self.answer


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"rank": 0}, libddp.ArgumentError, "together"),
        ({"rank": 0, "size": 0}, libddp.ArgumentError, "size is 0"),
        ({"rank": 2, "size": 2, "store": {}}, libddp.ArgumentError, "rank"),
        ({"address": 5}, libddp.ArgumentError, "address is 5"),
        ({"timeout": -1}, libddp.ArgumentError, "timeout is -1"),
        ({"store": [1]}, libddp.ArgumentError, "store is of <class 'list'>"),
        ({"rank": 0, "size": 2, "store": BrokenStore(None)}, ConnectionError, "the store is down"),
        (
            {"rank": 1, "size": 2, "store": BrokenStore("text")},
            libddp.ArgumentError,
            "<class 'str'>",
        ),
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
