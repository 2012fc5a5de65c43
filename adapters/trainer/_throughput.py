"""Adds up each step's loss, samples and times over the ranks."""

import array
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from libddp import Communicator

from ._history import EpochResult
from ._metrics import Metrics, Totals
from ._run_files import RunFiles, StepRecord

__all__ = ["LocalStep", "StepLog", "StepRecord"]

_COLUMNS = 6


class LocalStep(NamedTuple):
    """What one rank knows of a step. Its metrics may still be on their way on a GPU."""

    step: int
    epoch: int
    learning_rate: float
    metrics: Sequence[Metrics]
    weights: Sequence[float]
    samples: int
    data_seconds: float
    waiting_seconds: float
    seconds: float


class StepLog:
    """The ranks meet, and wait for a GPU, only once in some steps.

    The arithmetic waits for that too: between steps, code runs from cold caches.
    """

    def __init__(self, comm: Communicator, folder: Path | None) -> None:
        self._comm = comm
        self._folder = folder if comm.rank == 0 else None
        self.restart()

    def restart(self) -> None:
        self.of_epoch, self.of_call = Totals(), Totals()
        self.last: StepRecord | None = None
        self._pending: list[LocalStep] = []
        self._files: RunFiles | None = None

    @property
    def is_flushed(self) -> bool:
        return not self._pending

    def open(self, step: int) -> None:
        if self._files is None and self._folder is not None:
            self._files = RunFiles(self._folder, step)

    def add(self, step: LocalStep, period: int) -> None:
        self._pending.append(step)
        if len(self._pending) >= period or self.last is None:
            self.flush()

    def flush(self) -> None:
        steps, self._pending = self._pending, []
        if not steps:
            return
        rows = array.array("d")
        for step in steps:
            own = Totals()
            for metrics, weight in zip(step.metrics, step.weights, strict=True):
                own.add(metrics, weight)
            self.of_epoch.merge(own.means, own.sums)
            self.of_call.merge(own.means, own.sums)
            data, waiting = max(0.0, step.data_seconds), step.waiting_seconds
            compute = max(0.0, step.seconds - data - waiting)
            rows.extend((*own.means.get("loss", (0, 0)), step.samples, data, compute, waiting))
        self._comm.allreduce(rows, label="libddp.trainer log")
        records = [
            self._record(step, rows[index * _COLUMNS : (index + 1) * _COLUMNS])
            for index, step in enumerate(steps)
        ]
        self.last = records[-1]
        if self._files is not None:
            self._files.add_steps(records)

    def end_epoch(self) -> dict[str, float]:
        """Returns the epoch's training metrics."""
        self.flush()
        totals, self.of_epoch = self.of_epoch, Totals()
        return totals.combined(self._comm).values()

    def add_epoch(self, result: EpochResult) -> None:
        if self._files is not None:
            self._files.add_metrics(result.steps, result.epoch, "train", result.train)
            self._files.add_metrics(result.steps, result.epoch, "validation", result.validation)

    def _record(self, step: LocalStep, sums: Sequence[float]) -> StepRecord:
        loss, weight, samples, *times = sums
        data, compute, waiting = (seconds / self._comm.size for seconds in times)
        return StepRecord(
            step.step,
            step.epoch,
            loss / weight if weight else math.nan,
            step.learning_rate,
            round(samples),
            samples / (data + compute + waiting),
            data,
            compute,
            waiting,
        )
