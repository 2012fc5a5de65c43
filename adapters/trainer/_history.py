"""The results of past epochs, and which of them was the best."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from libddp import ArgumentError

from ._config import Config


class EpochResult(NamedTuple):
    """It is the same on all ranks."""

    epoch: int
    """Counted from 1."""
    steps: int
    """All updates up to its end."""
    train: dict[str, float]
    validation: dict[str, float]


def monitored(result: EpochResult, config: Config) -> float:
    """From validation if there was any, and otherwise from training."""
    metrics = result.validation or result.train
    if metrics and config.monitor not in metrics:
        raise ArgumentError(
            f"monitor is {config.monitor!r}, but the metrics are {', '.join(map(repr, metrics))}. "
            "Choose one of them."
        )
    return metrics.get(config.monitor, math.nan)


def epochs_since_best(history: Sequence[EpochResult], config: Config) -> int:
    sign = 1 if config.monitor_mode == "min" else -1
    best, since = math.inf, 0
    for result in history:
        score = sign * monitored(result, config)
        best, since = (score, 0) if score < best else (best, since + 1)
    return since
