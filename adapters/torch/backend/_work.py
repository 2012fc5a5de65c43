"""torch's Work and Future over libddp's."""

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future, collect_all

import libddp

from ._callbacks import CallbackOrder, is_in_callback, running_callbacks
from ._internals import WorkBase, frames_below_reducer, never_traced, typed_future, view_for_readers


def translate(error: BaseException) -> BaseException:
    if not isinstance(error, libddp.Error):
        return error
    translated = dist.DistBackendError(str(error))
    translated.__cause__ = error
    return translated


@never_traced
class Work(WorkBase):
    """An operation that has already succeeded, and the base of those that may not have."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self.tensors = tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def exception(self) -> BaseException | None:
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def synchronize(self) -> None:
        self.wait()

    def result(self) -> list[Tensor]:
        self.wait()
        return self.tensors

    def source_rank(self) -> int:
        raise RuntimeError("Only the Work of a receive has a source rank.")

    def get_future(self) -> Future[Any]:
        self.wait()
        future: Future[Any] = Future()
        future.set_result(self.tensors)
        return future


class _Finishers:
    """Runs a plan's finishers once, on whichever thread first sees the operation succeed."""

    def __init__(self, steps: list[Callable[[], object]]) -> None:
        self.steps = steps
        self.lock = threading.Lock()
        self.error: Exception | None = None

    def run(self, failure: BaseException | None = None) -> None:
        with self.lock:
            try:
                while self.steps and failure is None:
                    self.steps.pop()()
            except Exception as error:
                self.error = error
            self.steps.clear()


@never_traced
class PendingWork(Work):
    def __init__(
        self,
        handle: libddp.Work,
        tensors: list[Tensor],
        finishers: list[Callable[[], object]],
        order: CallbackOrder,
    ) -> None:
        WorkBase.__init__(self)
        self.tensors = tensors
        self.handle = handle
        self.order = order
        self.future: Future[Any] | None = None
        self.unresolved: list[Callable[[], None]] = []
        self.finishers = None
        if finishers:
            self.finishers = _Finishers(finishers)
            handle.on_complete(self.finishers.run)  # the program may never wait

    def poll(self, seconds: float | None) -> bool:
        """Whether the operation has succeeded within that time. Raises if it failed."""
        try:
            if not (self.handle.test() if seconds == 0 else self.handle.wait(seconds)):
                return False
        except libddp.Error as error:
            raise translate(error) from error
        if self.finishers is not None:
            self.finishers.run()
            if self.finishers.error is not None:
                raise self.finishers.error
        return True

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else 0
        if not self.poll(seconds if seconds > 0 else None):
            raise dist.DistBackendError(
                f"The operation timed out: it has not completed within the {seconds:g} s given to "
                "wait(). It goes on, so you may wait again."
            )
        if self.unresolved:
            self.resolve()
        return True

    def is_completed(self) -> bool:
        try:
            return self.poll(0)
        except Exception:
            return True

    def exception(self) -> BaseException | None:
        try:
            self.poll(0)
        except Exception as error:
            return error
        return None

    def source_rank(self) -> int:
        self.poll(None)
        messages = self.handle.messages
        return messages[0].rank if messages else super().source_rank()

    def get_future(self) -> Future[Any]:
        if self.future is not None:
            return self.future
        depth = frames_below_reducer()
        if depth == 0 and self.tensors and self.tensors[0].dtype == torch.float16:
            # The C++ FP16_COMPRESS hook insists on this kind, which Python cannot complete later.
            self.future = typed_future(self.result())
        else:
            self.future = self.future_of(self.tensors, holds_order=bool(depth))
        return self.future

    def new_future(self) -> Future[Any]:
        return Future()

    def future_of(self, value: object, holds_order: bool = False) -> Future[Any]:
        future = self.new_future()
        readable = view_for_readers(future)
        callbacks_have_run = self.order.hold() if holds_order else None

        def complete() -> None:
            try:
                with running_callbacks():
                    self.fill(future, value)
            finally:
                if callbacks_have_run is not None:
                    callbacks_have_run.set()

        self.unresolved.append(complete)
        # Callbacks run one at a time, so one that waited for a later one would wait for ever.
        if is_in_callback() or self.is_completed():
            self.resolve()
        else:
            self.handle.on_complete(self.resolve)
        return readable

    def fill(self, future: Future[Any], value: object) -> None:
        try:
            self.poll(None)
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(value)

    def resolve(self, error: BaseException | None = None) -> None:
        try:
            complete = self.unresolved.pop()
        except IndexError:  # another thread came first
            return
        complete()


@never_traced
class CombinedWork(Work):
    def __init__(self, parts: Sequence[Work]) -> None:
        super().__init__([tensor for part in parts for tensor in part.tensors])
        self.parts = parts

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(part.wait(timeout) for part in self.parts)

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self.parts)

    def exception(self) -> BaseException | None:
        return next(filter(None, (part.exception() for part in self.parts)), None)

    def get_future(self) -> Future[Any]:
        if gpu := next((tensor.device for tensor in self.tensors if tensor.is_cuda), None):
            self.wait()
            future: Future[Any] = Future(devices=[gpu])
            future.set_result(self.tensors)
            return future
        all_done = collect_all([part.get_future() for part in self.parts])
        return all_done.then(lambda _: self.result())
