"""The Work of operations on a GPU."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

import libddp

from ._callbacks import CallbackOrder
from ._internals import never_traced, raw_stream
from ._plan import Plan
from ._work import PendingWork, Work, translate


@never_traced
class StreamWork(PendingWork):
    """Waiting orders the current stream, and lets the host go on."""

    def __init__(
        self,
        handle: libddp.Work,
        tensors: list[Tensor],
        plan: Plan,
        order: CallbackOrder,
        side_stream: Any,
    ) -> None:
        PendingWork.__init__(self, handle, tensors, [], order)
        self.side_stream = side_stream
        self.device_index: int = side_stream.device_index
        self.copied: Any = None
        if plan.finishers:
            # The program may never wait, so the copies are enqueued now.
            self.wait()
            plan.finish()
            self.copied = torch.cuda.current_stream(self.device_index).record_event()
        # Nobody else will look at the handle, which keeps the tensors until somebody does.
        handle.on_complete(bool)

    def poll(self, seconds: float | None) -> bool:
        if not super().poll(seconds):
            return False
        return self.copied is None or seconds != 0 or self.copied.query()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout:
            super().wait(timeout)
        try:
            self.handle.wait_on_stream(raw_stream(self.device_index))
        except libddp.Error as error:
            raise translate(error) from error
        if self.copied is not None:
            torch.cuda.current_stream(self.device_index).wait_event(self.copied)
        return True

    def future_of(self, value: object, holds_order: bool = False) -> Future[Any]:
        """Complete at once. It holds an event of the side stream, which its readers wait for."""
        future: Future[Any] = Future(devices=[self.side_stream.device])
        with torch.cuda.stream(self.side_stream):
            self.wait()
            future.set_result(value)
        return future


@never_traced
class StagedWork(PendingWork):
    """The data passes through the host, so waiting blocks that."""

    def __init__(
        self, handle: libddp.Work, tensors: list[Tensor], plan: Plan, order: CallbackOrder
    ) -> None:
        assert plan.gpu is not None
        self.device = device = plan.gpu
        finishers: list[Callable[[], object]] = []
        if plan.finishers:
            stream = torch.cuda.current_stream(device)

            def finish() -> None:
                with torch.cuda.device(device), torch.cuda.stream(stream):
                    plan.finish()
                    stream.synchronize()

            finishers.append(finish)
        PendingWork.__init__(self, handle, tensors, finishers, order)

    def new_future(self) -> Future[Any]:
        return Future(devices=[self.device])


class Batch:
    """Sends and receives that must start together, or NCCL would run them one after another."""

    def __init__(self, plan: Plan, start: Callable[[Plan], PendingWork]) -> None:
        self.plan = plan
        self.start = start
        self.work: PendingWork | None = None

    def started(self) -> PendingWork:
        if self.work is None:
            self.work = self.start(self.plan)
        return self.work


@never_traced
class BatchedWork(Work):
    def __init__(self, batch: Batch, tensors: list[Tensor], source: int | None) -> None:
        super().__init__(tensors)
        self.batch = batch
        self.source = source

    def wait(self, timeout: timedelta | None = None) -> bool:
        return self.batch.started().wait(timeout)

    def is_completed(self) -> bool:
        return self.batch.started().is_completed()

    def exception(self) -> BaseException | None:
        return self.batch.started().exception()

    def source_rank(self) -> int:
        return super().source_rank() if self.source is None else self.source

    def get_future(self) -> Future[Any]:
        return self.batch.started().future_of(self.tensors)
