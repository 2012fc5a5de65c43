"""A picture of a run's loss, and of where its time went."""

import os
from pathlib import Path

import numpy as np

from libddp import ArgumentError

from ._run_files import EPOCHS_FILE, STEPS_FILE, StepRecord, whole_rows

_MOST_POINTS = 300
_PARTS = {"data": "#e69f00", "compute": "#56b4e9", "waiting": "#cc79a7"}


def plot(folder: str | os.PathLike[str], path: str | os.PathLike[str] | None = None) -> Path:
    """Draws the run in an output folder, also one that is still going, and returns the file.

    The default is `run.png` in that folder. The suffix chooses the format, such as `.svg`.
    """
    from matplotlib.figure import Figure

    folder = Path(folder)
    rows = _read(folder / STEPS_FILE, len(StepRecord._fields))
    if not rows:
        raise ArgumentError(
            f"There are no steps in {folder / STEPS_FILE}. Pass the output_dir of a run that has "
            "trained."
        )
    table = np.array(rows, float)
    parts = np.array_split(table, min(len(table), _MOST_POINTS))
    points = dict(zip(StepRecord._fields, np.array([p.mean(0) for p in parts]).T, strict=True))
    totals = dict(zip(StepRecord._fields, table.sum(0), strict=True))
    seconds = sum(totals[f"{part}_seconds"] for part in _PARTS)

    figure = Figure(figsize=(11, 4), layout="constrained")
    losses, times = figure.subplots(1, 2)
    losses.plot(points["step"], points["loss"], label="training")
    epochs = _read(folder / EPOCHS_FILE, 5)
    if found := [(int(r[0]), float(r[4])) for r in epochs if r[2:4] == ["validation", "loss"]]:
        losses.plot(*zip(*found, strict=True), "o--", label="validation")
    losses.set(title="Loss", xlabel="step")
    losses.legend()

    stack = [1e3 * points[f"{part}_seconds"] for part in _PARTS]
    labels = [f"{part} {totals[f'{part}_seconds'] / seconds:.0%}" for part in _PARTS]
    times.stackplot(points["step"], stack, labels=labels, colors=list(_PARTS.values()))
    times.set(
        title=f"Time per step: {totals['samples'] / seconds:,.0f} samples per second",
        xlabel="step",
        ylabel="ms",
        ylim=(0, 1.3 * np.percentile(np.sum(stack, 0), 95)),  # a first step may take far longer
    )
    times.legend(ncols=3, loc="upper center")
    path = folder / "run.png" if path is None else Path(path)
    figure.savefig(path, dpi=120)
    return path


def _read(path: Path, width: int) -> list[list[str]]:
    if not path.exists():
        return []
    with path.open(newline="", encoding="utf-8", errors="replace") as file:
        return list(whole_rows(file, width))
