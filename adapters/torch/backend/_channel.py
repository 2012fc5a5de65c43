"""The communicator behind one process group: makes plans, and submits them."""

import atexit
import contextlib
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Self

import torch.distributed as dist
from torch import Tensor

import libddp

from ._arena import Arena
from ._callbacks import CallbackOrder
from ._internals import Store, never_traced
from ._plan import Call, Plan
from ._work import PendingWork, Work, translate

Planner = Callable[..., list[Tensor]]

# DDP leaves a collective behind that it has no use for, but that other ranks may be waiting for.
_LINGER_SECONDS = 2.0
_NO_TIME = timedelta(0)

_open: "weakref.WeakSet[Channel]" = weakref.WeakSet()


def _seconds(timeout: timedelta) -> float:
    """LIBDDP_TIMEOUT replaces torch's default, but not a timeout that the program names."""
    setting = libddp.settings()["LIBDDP_TIMEOUT"].value
    if timeout == dist.default_pg_timeout and setting:
        with contextlib.suppress(ValueError):  # the library reports a malformed one
            return float(setting)
    return timeout.total_seconds() if timeout > _NO_TIME else float("inf")


def _start(target: Any, call: Call, **options: Any) -> Any:
    method, arguments, out, label = call
    if out is not None:
        options["out"] = out
    return getattr(target, method)(*arguments, label=label, **options)


@never_traced
class Channel:
    def __init__(self, comm: libddp.Communicator, timeout: float | None) -> None:
        self.comm = comm
        self.timeout = timeout
        self.origin = comm
        self.ranks_in_origin: Sequence[int] = range(comm.size)
        self.arena = Arena(comm)
        self.order = CallbackOrder()
        self.newest: libddp.Work | None = None  # collective
        self.collected: list[Work] | None = None  # while torch's coalescing manager is open
        _open.add(self)

    @classmethod
    def join(cls, store: Store, rank: int, size: int, timeout: timedelta) -> Self:
        """The origin runs no collectives, so new groups can still be made after one has failed."""
        try:
            seconds = _seconds(timeout)
            origin = libddp.Communicator(rank=rank, size=size, store=store, timeout=seconds)
        except libddp.Error as error:
            raise translate(error) from error
        return cls(origin, None).derive(range(size), timeout)

    def derive(self, ranks: Sequence[int], timeout: timedelta) -> Self:
        """Only these ranks call it."""
        in_origin = [self.ranks_in_origin[rank] for rank in ranks]
        try:
            derived = type(self)(self.origin.subset(in_origin), _seconds(timeout))
        except libddp.Error as error:
            raise translate(error) from error
        derived.origin, derived.ranks_in_origin = self.origin, in_origin
        return derived

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = _seconds(timeout)

    def collective(self, planner: Planner, *arguments: Any) -> Work:
        """The last argument is torch's options."""
        options = arguments[-1]
        timeout = options.timeout
        plan = Plan(self.comm, timeout.total_seconds() if timeout > _NO_TIME else self.timeout)
        if self.order.awaited:
            self.order.take_turn()
        try:
            try:
                tensors = planner(plan, *arguments)
            except Exception as error:
                # Or the other ranks would pair their call with this rank's next one.
                with contextlib.suppress(libddp.Error):
                    self.comm.refuse(str(error))
                raise
            if options.asyncOp:
                self.newest = handle = self.submit(plan, True)
                return self.pending(handle, plan, tensors)
            self.submit(plan, False)
            self.newest = None  # or it would keep its tensors
        except libddp.Error as error:
            raise translate(error) from error
        while plan.finishers:
            plan.finishers.pop()()
        return Work(tensors)

    def message(self, planner: Planner, *arguments: Any) -> Work:
        plan = Plan(self.comm, self.timeout)
        try:
            tensors = planner(plan, *arguments)
            return self.pending(self.submit(plan, True), plan, tensors)
        except libddp.Error as error:
            raise translate(error) from error

    def submit(self, plan: Plan, async_op: bool) -> Any:
        if len(plan.calls) == 1:
            return _start(self.comm, plan.calls[0], timeout=plan.timeout, async_op=async_op)
        with self.comm.group(async_op=async_op) as group:
            for call in plan.calls:
                _start(group, call, timeout=plan.timeout)
        return group.work

    def pending(self, handle: libddp.Work, plan: Plan, tensors: list[Tensor]) -> Work:
        work = PendingWork(handle, tensors, plan.finishers, self.order)
        if self.collected is not None:
            self.collected.append(work)
        return work

    def linger(self) -> None:
        if self.newest is not None and not self.comm.closed:
            with contextlib.suppress(libddp.Error):
                self.newest.wait(_LINGER_SECONDS)

    def close(self) -> None:
        self.linger()
        self.comm.close()
        self.arena.trim()
        self.origin = self.comm  # the origin ends with its last group


@atexit.register
def _linger_at_exit() -> None:
    for channel in list(_open):
        channel.linger()
