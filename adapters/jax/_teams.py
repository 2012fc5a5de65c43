"""Communicators as JAX's programs know them, and the default one."""

import atexit
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax

import libddp
from libddp import _ext
from libddp._world import latest

from . import _handlers, _internals, _order


class Team(NamedTuple):
    comm: libddp.Communicator  # so that a traced function keeps it alive
    number: int

    def __repr__(self) -> str:
        return f"communicator {self.number}"


class _DistributedStore:
    """The key-value service of jax.distributed, as a store for libddp."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def set(self, key: str, value: bytes) -> None:
        self._client.key_value_set_bytes(key, value, allow_overwrite=True)

    def get(self, key: str) -> bytes | None:
        try:
            return bytes(self._client.key_value_try_get_bytes(key))
        except jax.errors.JaxRuntimeError as error:
            if "NOT_FOUND" in str(error):
                return None
            raise


_lock = threading.RLock()
_numbers: weakref.WeakKeyDictionary[libddp.Communicator, int] = weakref.WeakKeyDictionary()
_failed: weakref.WeakSet[libddp.Communicator] = weakref.WeakSet()  # and reported
_distributed_world: libddp.Communicator | None = None
_places: weakref.WeakKeyDictionary[Any, Counter[int]] = weakref.WeakKeyDictionary()


def world() -> libddp.Communicator:
    """The default communicator. The first call joins the other ranks, and so is collective.

    It has the processes of jax.distributed if that is initialised, and is libddp.world() otherwise.
    """
    global _distributed_world
    job = _internals.distributed_job()
    if job is None:
        return libddp.world()
    with _lock:
        comm = _distributed_world and latest(_distributed_world)
        if comm is None or comm.closed:
            rank, size, client = job
            comm = libddp.Communicator(rank=rank, size=size, store=_DistributedStore(client))
        _distributed_world = comm
        return comm


def team_of(comm: libddp.Communicator | None) -> Team:
    if comm is None:
        comm = world()
    elif not isinstance(comm, libddp.Communicator):
        raise libddp.ArgumentError(
            f"comm is {comm!r}. Pass a libddp.Communicator, or leave it out for all ranks."
        )
    if comm.closed:
        raise libddp.StateError("The communicator is closed. Create a new one.")
    with _lock:
        if comm not in _numbers:
            _numbers[comm] = _handlers.borrow(_ext.lend(comm, _handlers.GIVE_BACK, _order.settle))
        return Team(comm, _numbers[comm])


def next_place(team: Team) -> int:
    """Counts a team's collectives in the function that is being traced, from 1."""
    trace = _internals.current_trace()
    if trace is None:
        return 0
    counts = _places.setdefault(trace, Counter())
    counts[team.number] += 1
    return counts[team.number]


def wait_for(comms: Iterable[libddp.Communicator]) -> None:
    failure = _order.settle()
    # A device reports its failure only to a later call.
    for comm in comms:
        if comm.closed or not comm.device_transport or comm in _failed:
            continue
        try:
            comm.synchronize()
        except libddp.Error as error:
            _failed.add(comm)
            failure = failure or error
    if failure:
        raise failure


def synchronize() -> None:
    """Waits for all of this thread's collectives, and raises libddp's exception if one has failed.

    Either way, later calls start afresh.
    """
    with _lock:
        comms = list(_numbers)
    wait_for(comms)


@atexit.register  # after libddp's and JAX's handlers, so it runs before them
def _finish() -> None:
    has_raised = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    if has_raised and _order.is_pending():  # the other ranks may never come
        for comm in list(_numbers):
            comm.abort("its program raised an exception")
    _order.settle()
