"""Each step's loss, samples and times, over all ranks."""

import array
import math
from collections.abc import Sequence
from typing import NamedTuple

from libddp import Communicator

from ._metrics import Metrics, Totals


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


class LocalStep(NamedTuple):
    """What one rank knows of a step. Its metrics may still be on their way on a GPU."""

    step: int
    epoch: int
    learning_rate: float
    metrics: Sequence[tuple[Metrics, float]]
    samples: int
    data_seconds: float
    compute_seconds: float
    waiting_seconds: float


_COLUMNS = 6


def combine_steps(
    comm: Communicator, steps: Sequence[LocalStep], totals: Sequence[Totals]
) -> list[StepRecord]:
    """Collective. Also adds the steps' metrics to each of `totals`."""
    rows = array.array("d")
    for step in steps:
        own = Totals()
        for metrics, weight in step.metrics:
            own.add(metrics, weight)
        for total in totals:
            total.merge(own.means, own.sums)
        rows.extend((*own.means.get("loss", (0, 0)), *step[4:]))
    comm.allreduce(rows, label="libddp.trainer steps")
    records = []
    for index, step in enumerate(steps):
        loss, weight, samples, *times = rows[index * _COLUMNS : (index + 1) * _COLUMNS]
        data, compute, waiting = (seconds / comm.size for seconds in times)
        mean = loss / weight if weight else math.nan
        speed = samples / (data + compute + waiting)
        records.append(
            StepRecord(
                step.step, step.epoch, mean, step.learning_rate, int(samples), speed, data, compute, waiting
            )
        )
    return records
