"""The one progress bar of a job."""

import math
import sys
import time
from collections.abc import Sized
from typing import TYPE_CHECKING, Any

from ._history import EpochResult
from ._throughput import StepRecord

if TYPE_CHECKING:
    from ._operator import Operator

_SECONDS_APART = 0.1  # a small model's step would feel an update of its own


class ProgressBar:
    def __init__(self, operator: "Operator", last_epoch: int, is_shown: bool) -> None:
        self._operator, self._last_epoch = operator, last_epoch
        self._validation = ""
        self._bar: Any = None
        self._record: StepRecord | None = None
        self._unshown, self._due = 0, 0.0
        if is_shown:
            from tqdm.auto import tqdm

            self._bar = tqdm(
                desc=self._title(),
                total=self._total(),
                initial=operator.steps,
                unit="step",
                # In a log file, each update is one more line.
                mininterval=0.2 if sys.stderr.isatty() or "ipykernel" in sys.modules else 10,
            )

    def step(self) -> None:
        if self._bar is not None:
            self._unshown += 1
            if time.monotonic() >= self._due:
                self._catch_up()

    def _catch_up(self) -> None:
        record = self._operator.last_record
        if record is not None and record is not self._record:
            text = f"loss={record.loss:.4g}, {record.samples_per_second:,.1f} samples/s"
            self._bar.set_postfix_str(text + self._validation, refresh=False)
        self._bar.update(self._unshown)
        self._record, self._unshown, self._due = record, 0, time.monotonic() + _SECONDS_APART

    def end_epoch(self, result: EpochResult) -> None:
        if self._bar is not None:
            self._catch_up()
            found = ", ".join(f"{name}={value:.4g}" for name, value in result.validation.items())
            self._validation = f", validation {found}" if found else ""
            loss = result.train.get("loss", math.nan)
            self._bar.set_postfix_str(f"loss={loss:.4g}{self._validation}", refresh=False)
            self._bar.set_description_str(self._title(), refresh=False)

    def close(self) -> None:
        if self._bar is not None:
            self._catch_up()
            self._bar.close()

    def _title(self) -> str:
        return f"epoch {min(self._operator.epoch + 1, self._last_epoch)}/{self._last_epoch}"

    def _total(self) -> int | None:
        operator = self._operator
        try:
            batches = len(operator.train_loader) if isinstance(operator.train_loader, Sized) else 0
        except TypeError:  # a loader of a stream
            return None
        before = operator.history[-1].steps if operator.history else 0
        each = math.ceil(batches / operator.accumulation_steps)
        return before + each * max(0, self._last_epoch - operator.epoch) if each else None
