"""Metrics that come out as in one process, however ranks and batches divide the samples."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from libddp import ArgumentError, Communicator, MismatchError

from ._messages import gather_json


@dataclass(frozen=True, slots=True)
class Mean:
    """A mean of `weight` items. A bare number is a mean with the batch's weight."""

    value: Any
    weight: Any


@dataclass(frozen=True, slots=True)
class Sum:
    """Is added up over batches and ranks. Integers stay exact."""

    value: Any


Metrics: TypeAlias = Mapping[str, Any]
"""One batch's metrics by name: numbers or arrays of one element, `Mean`s and `Sum`s."""


def number_of(name: str, value: Any) -> float:
    try:
        number = value.item() if hasattr(value, "item") else value
    except (RuntimeError, TypeError, ValueError):
        number = None
    if not isinstance(number, int | float):
        shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
        raise ArgumentError(
            f"The metric {name!r} is a {type(value).__name__}{shape}. Return one number for a "
            "batch, such as its mean, or wrap a count in libddp.trainer.Sum."
        )
    return number


class Totals:
    """This rank's metrics so far."""

    def __init__(self) -> None:
        self.means: dict[str, list[float]] = {}  # the weighted sum, and the weight
        self.sums: dict[str, float] = {}

    def add(self, metrics: Metrics, weight: float) -> None:
        for name, value in metrics.items():
            if isinstance(value, Sum):
                self.sums[name] = self.sums.get(name, 0) + number_of(name, value.value)
                continue
            share = weight
            if isinstance(value, Mean):
                value, share = value.value, value.weight
            if share := number_of(name, share):  # a mean of nothing is often NaN
                total = self.means.setdefault(name, [0.0, 0.0])
                total[0] += number_of(name, value) * share
                total[1] += share

    def merge(self, means: Mapping[str, list[float]], sums: Mapping[str, float]) -> None:
        for name, (total, weight) in means.items():
            before = self.means.get(name, (0.0, 0.0))
            self.means[name] = [before[0] + total, before[1] + weight]
        for name, total in sums.items():
            self.sums[name] = self.sums.get(name, 0) + total

    def combined(self, comm: Communicator) -> "Totals":
        """Collective. A rank need not have seen every metric, or any."""
        whole = Totals()
        for means, sums in gather_json(comm, "libddp.trainer metrics", [self.means, self.sums]):
            whole.merge(means, sums)
        if both := sorted(whole.means.keys() & whole.sums.keys()):
            raise MismatchError(
                f"The metric {both[0]!r} is a Sum in some batches and a mean in others. Return "
                "the same kind each time."
            )
        return whole

    def as_metrics(self) -> Metrics:
        means = {name: Mean(total / weight, weight) for name, (total, weight) in self.means.items()}
        return means | {name: Sum(total) for name, total in self.sums.items()}

    def values(self) -> dict[str, float]:
        return {name: total / weight for name, (total, weight) in self.means.items()} | self.sums
