"""A run's CSV files and TensorBoard events, which rank 0 writes."""

import csv
import io
import itertools
import math
import os
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

STEPS_FILE, EPOCHS_FILE, EVENTS_FOLDER = "steps.csv", "epochs.csv", "tensorboard"
_EPOCH_COLUMNS = ("step", "epoch", "data", "metric", "value")
_TAGS = {
    "loss": "step/loss",
    "learning_rate": "step/learning_rate",
    "samples_per_second": "step/samples_per_second",
    "data_seconds": "seconds/data",
    "compute_seconds": "seconds/compute",
    "waiting_seconds": "seconds/waiting",
}


class StepRecord(NamedTuple):
    """One update. The times are means over the ranks, and add up to the step's."""

    step: int
    epoch: int
    loss: float
    learning_rate: float
    samples: int
    samples_per_second: float
    data_seconds: float
    compute_seconds: float
    waiting_seconds: float


class RunFiles:
    """Goes on after `step`: what a killed run wrote about later steps is dropped."""

    def __init__(self, folder: Path, step: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._steps, self._epochs = folder / STEPS_FILE, folder / EPOCHS_FILE
        if step == 0:
            _set_aside([self._steps, self._epochs])
        _keep_rows(self._steps, StepRecord._fields, step)
        _keep_rows(self._epochs, _EPOCH_COLUMNS, step)
        self._events = _Events(folder / EVENTS_FOLDER, step)
        self._has_failed = False

    def add_steps(self, records: Sequence[StepRecord]) -> None:
        for record in records:
            self._events.add(record.step, {tag: getattr(record, k) for k, tag in _TAGS.items()})
        self._append(self._steps, records)

    def add_metrics(self, step: int, epoch: int, data: str, metrics: Mapping[str, float]) -> None:
        self._events.add(step, {f"{data}/{name}": value for name, value in metrics.items()})
        rows = [(step, epoch, data, _as_text(name), value) for name, value in metrics.items()]
        self._append(self._epochs, rows)

    def _append(self, path: Path, rows: Iterable[Sequence[object]]) -> None:
        try:
            with path.open("a", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows(rows)
            self._events.flush()
        except OSError as error:
            if not self._has_failed:
                message = f"Training goes on, but its log in {path.parent} has gaps: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
            self._has_failed = True


class _Events:
    """One event for each step, with no thread that would compete with the training."""

    def __init__(self, folder: Path, step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder.mkdir(exist_ok=True)
        # TensorBoard reads files in the order of their names.
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._event, self._pending = Event, io.BytesIO()
        self._writer = RecordWriter(self._pending)
        start = SessionLog(status=SessionLog.START)  # hides older events from this step on
        for fields in {"file_version": "brain.Event:2"}, {"step": step + 1, "session_log": start}:
            self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self.flush()

    def add(self, step: int, values: Mapping[str, float]) -> None:
        event = self._event(wall_time=time.time(), step=step)
        for tag, value in values.items():
            if not math.isnan(value) or tag.endswith("loss"):
                event.summary.value.add(tag=tag, simple_value=value)
        self._writer.write(event.SerializeToString())

    def flush(self) -> None:
        data = self._pending.getvalue()
        self._pending.seek(0)
        self._pending.truncate()
        with self._path.open("ab") as file:
            file.write(data)


def _as_text(name: str) -> str:
    """A spreadsheet would take these for the start of a formula."""
    return f"'{name}" if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name


def _set_aside(paths: Sequence[Path]) -> None:
    """An earlier run's steps.csv becomes steps.1.csv."""
    for number in itertools.count(1):
        moves = [(path, path.with_suffix(f".{number}.csv")) for path in paths]
        if not any(new.exists() for _, new in moves):
            break
    for path, new in moves:
        if path.exists():
            path.rename(new)


def _keep_rows(path: Path, columns: Sequence[str], last_step: int) -> None:
    partial = path.with_suffix(".partial")
    with partial.open("w", newline="", encoding="utf-8") as kept:
        writer = csv.writer(kept)
        writer.writerow(columns)
        if path.exists():
            with path.open(newline="", encoding="utf-8", errors="replace") as file:
                writer.writerows(
                    row for row in whole_rows(file, len(columns)) if int(row[0]) <= last_step
                )
    partial.replace(path)


def whole_rows(lines: Iterable[str], width: int) -> Iterable[list[str]]:
    """Leaves out the header, and a row that a kill has cut short."""
    rows = csv.reader(line for line in lines if line.endswith("\n"))
    return (row for row in rows if len(row) == width and row[0].isdecimal())
