"""What goes on around the steps: resuming, validation, callbacks, checkpoints and stopping."""

import contextlib
import math
import signal
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from libddp import ArgumentError

from ._config import Config
from ._history import EpochResult, epochs_since_best, monitored
from ._messages import largest
from ._progress import ProgressBar

if TYPE_CHECKING:
    from ._operator import Operator

CHECKPOINTS_FOLDER = "checkpoints"


class Callback:
    """Override what you need. It runs on each rank that passes it."""

    def on_start(self, operator: "Operator") -> None:
        """Before the first step, and after resuming."""

    def on_step(self, operator: "Operator") -> None:
        """After each update."""

    def on_epoch(self, operator: "Operator", result: EpochResult) -> None:
        """After an epoch's validation and its scheduler step, and before its checkpoint."""

    def on_end(self, operator: "Operator") -> None:
        """After the last step, unless an exception has ended the training."""


class Fit:
    """Lasts as long as its operator, since each call goes on where the last one ended."""

    def __init__(self, config: Config) -> None:
        self.stop_is_wanted = False
        self._config = config
        self._folder = None if config.output_dir is None else config.output_dir / CHECKPOINTS_FOLDER
        self._has_started = False
        self._reached = 0  # the epoch at which the last call ended, or would have without a resume
        self._patient_from = 0

    def run(
        self, operator: "Operator", epochs: int, callbacks: Sequence[Callback], progress: bool
    ) -> None:
        _check(epochs, callbacks)
        if not self._has_started and self._folder is not None:
            self._start(operator, self._folder)
        elif self._folder is None:
            self._reached = operator.epoch
        self._has_started, self.stop_is_wanted = True, False
        goal = min(self._reached, operator.epoch) + epochs
        try:
            with self._catching_signals(operator), operator._failing_together():
                bar = ProgressBar(operator, goal, progress and operator.comm.rank == 0)
                with contextlib.closing(bar):
                    must_exit = self._train(operator, goal, callbacks, bar)
                for callback in callbacks:
                    callback.on_end(operator)
        finally:
            self._reached = min(goal, operator.epoch)
        if must_exit:
            raise SystemExit(0)
        if self._is_out_of_patience(operator):
            self._patient_from = len(operator.history)

    def _start(self, operator: "Operator", folder: Path) -> None:
        if operator.steps:  # the user has loaded or trained it
            self._reached = operator.epoch
        elif self._config.checkpoint.resume:
            operator.load(folder)
        elif operator._checkpoints(folder).list():
            raise ArgumentError(
                f"{folder} has another run's checkpoints, and checkpoint.resume is false. Choose "
                "another output_dir, or delete them."
            )
        with operator._failing_together():
            if operator.comm.rank == 0:
                self._config.save(folder.parent)

    def _train(
        self, operator: "Operator", goal: int, callbacks: Sequence[Callback], bar: ProgressBar
    ) -> bool:
        """True if a signal, or another request to the communicator, has ended it."""
        comm, every = operator.comm, self._config.checkpoint
        has_callbacks = largest(comm, "libddp.trainer callbacks", len(callbacks))
        for callback in callbacks:
            callback.on_start(operator)
        is_done = operator.epoch >= goal or self._is_out_of_patience(operator)
        must_exit = False
        while not is_done:
            is_due, metric = False, None
            if operator._step():
                bar.step()
                for callback in callbacks:
                    callback.on_step(operator)
                is_due = bool(every.every_steps and operator.steps % every.every_steps == 0)
            if has_ended := operator._epoch_is_over:
                result = operator._close_epoch(validating=operator.validation_loader is not None)
                bar.end_epoch(result)
                for callback in callbacks:
                    callback.on_epoch(operator, result)
                is_done = operator.epoch >= goal or self._is_out_of_patience(operator)
                if self._folder is not None:
                    metric = monitored(result, self._config)
                    is_due |= bool(every.every_epochs and result.epoch % every.every_epochs == 0)
                    is_due |= epochs_since_best(operator.history, self._config) == 0
            if operator.is_synchronous or has_ended or operator._log.is_flushed:
                must_exit = operator.stop_requested()
                if has_callbacks or not operator.is_synchronous:
                    wish = largest(
                        comm, "libddp.trainer stop", 2 * must_exit or self.stop_is_wanted
                    )
                    must_exit, is_done = wish == 2, is_done or wish == 1
                is_done |= must_exit
            if self._folder is not None and (is_due or is_done):
                operator.save(
                    self._folder, None if metric is None or math.isnan(metric) else metric
                )
        operator._log.flush()
        operator.settle()
        operator.end_training()
        return must_exit

    def _is_out_of_patience(self, operator: "Operator") -> bool:
        if self._config.patience is None:
            return False
        since = epochs_since_best(operator.history[self._patient_from :], self._config)
        return since >= self._config.patience

    @contextlib.contextmanager
    def _catching_signals(self, operator: "Operator") -> Iterator[None]:
        """Only where there is somewhere to save, and only while it trains."""
        numbers = self._config.checkpoint.signal_numbers
        is_main = threading.current_thread() is threading.main_thread()
        if self._folder is None or not numbers or not is_main:
            yield
            return
        before = {number: signal.getsignal(number) for number in numbers}
        operator.comm.stop_on_signal(*numbers)
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _check(epochs: object, callbacks: Sequence[object]) -> None:
    if type(epochs) is not int or epochs < 0:
        raise ArgumentError(f"epochs is {epochs!r}. Pass a whole number, 0 or more.")
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise ArgumentError(
                f"{callback!r} is not a callback. Pass an instance of a subclass of "
                "libddp.trainer.Callback."
            )
