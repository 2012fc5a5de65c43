"""The communicator behind one process group: makes plans, and submits them."""

import atexit
import contextlib
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

import libddp

from . import _planners
from ._arena import Arena
from ._callbacks import CallbackOrder
from ._gpu_work import Batch, BatchedWork, StagedWork, StreamWork
from ._internals import Store, batch_goes_on, never_traced, raw_stream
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


def _start(target: Any, call: Call, options: dict[str, Any]) -> Any:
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
        self.gpu: torch.device | None = None  # once a collective has run there
        self.side_stream: Any = None
        self.batch: Batch | None = None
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

    def attach(self, device: torch.device | None) -> None:
        """Collective. Until the devices are attached, their messages are staged."""
        if device is not None and device.type == "cuda":
            try:
                self.comm.attach_device(device.index)
            except libddp.Error as error:
                raise translate(error) from error
            self.gpu = device

    def barrier(self, options: Any) -> Work:
        """Once the group has used a GPU, this also waits for all ranks' current streams."""
        if self.gpu is None:
            return self.collective(_planners.barrier, options)
        work = self.collective(_planners.barrier_on_gpu, self.gpu, options)
        if isinstance(work, StreamWork):
            return PendingWork(work.handle, [], [], self.order)
        if not options.asyncOp:
            try:
                self.comm.synchronize()
            except libddp.Error as error:
                raise translate(error) from error
        return work

    def collective(self, planner: Planner, *arguments: Any) -> Work:
        """The last argument is torch's options."""
        options = arguments[-1]
        timeout = options.timeout
        plan = Plan(self.comm, timeout.total_seconds() if timeout > _NO_TIME else self.timeout)
        if self.order.awaited:
            self.order.take_turn()
        if self.batch is not None:
            self.batch.started()
        try:
            try:
                tensors = planner(plan, *arguments)
            except Exception as error:
                # Or the other ranks would pair their call with this rank's next one.
                with contextlib.suppress(libddp.Error):
                    self.comm.refuse(str(error))
                raise
            handle = self.submit(plan, options.asyncOp)
            self.gpu = plan.gpu or self.gpu
            if options.asyncOp:
                self.newest = handle
                return self.collect(self.pending(handle, plan, tensors))
            self.newest = None  # or it would keep its tensors
        except libddp.Error as error:
            raise translate(error) from error
        if plan.finishers:
            plan.finish()
        return Work(tensors)

    def message(self, planner: Planner, tensors: list[Tensor], peer: int | None, tag: int) -> Work:
        plan = Plan(self.comm, self.timeout)
        try:
            planner(plan, tensors, peer, tag)
            if plan.gpu is None:
                work = self.pending(self.submit(plan, True), plan, tensors)
            elif tag != 0 or self.comm.device_transport in (None, "staged"):
                work = StagedWork(self.submit(plan, True), tensors, plan, self.order)
            elif self.batch or self.collected is not None or batch_goes_on():
                source = peer if planner is _planners.recv else None
                return self.collect(BatchedWork(self.add_to_batch(plan), tensors, source))
            else:
                work = self.pending(self.submit(plan, True), plan, tensors)
            return self.collect(work)
        except libddp.Error as error:
            raise translate(error) from error
        finally:
            if self.batch is not None and self.collected is None and not batch_goes_on():
                self.batch.started()

    def add_to_batch(self, plan: Plan) -> Batch:
        if self.batch is None:
            self.batch = Batch(plan, self.start_batch)
        else:
            self.batch.plan.calls += plan.calls
            self.batch.plan.finishers += plan.finishers
        return self.batch

    def start_batch(self, plan: Plan) -> PendingWork:
        self.batch = None
        try:
            return self.pending(self.submit(plan, True), plan, [])
        except libddp.Error as error:
            raise translate(error) from error

    def end_coalescing(self) -> list[Work]:
        parts, self.collected = self.collected, None
        if self.batch is not None:
            self.batch.started()
        return parts or []

    def submit(self, plan: Plan, async_op: bool) -> Any:
        options: dict[str, Any] = {"timeout": plan.timeout}
        if plan.gpu is not None:
            options["device"], options["stream"] = plan.gpu.index, raw_stream(plan.gpu.index)
        if len(plan.calls) == 1:
            options["async_op"] = async_op
            return _start(self.comm, plan.calls[0], options)
        with self.comm.group(async_op=async_op) as group:
            for call in plan.calls:
                _start(group, call, options.copy())
        return group.work

    def pending(self, handle: libddp.Work, plan: Plan, tensors: list[Tensor]) -> PendingWork:
        if plan.gpu is None:
            return PendingWork(handle, tensors, plan.finishers, self.order)
        if self.comm.device_transport == "staged":
            return StagedWork(handle, tensors, plan, self.order)
        if self.side_stream is None:
            self.side_stream = torch.cuda.Stream(plan.gpu, priority=-1)  # type: ignore[no-untyped-call]
        return StreamWork(handle, tensors, plan, self.order, self.side_stream)

    def collect(self, work: Work) -> Work:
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
