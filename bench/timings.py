"""Timed bursts of calls, grouped by how far apart the two CPUs were.

A hypervisor moves virtual CPUs about once a second, which changes a time by up to ten times. So
contenders are compared only at the same distance.
"""

import statistics
from collections import Counter
from dataclasses import dataclass, field

# Upper bounds in nanoseconds. On an EPYC host these are one core, one die, and two dies.
DISTANCES = {"under 28 ns": 28, "28 to 70 ns": 70, "over 70 ns": float("inf")}
# A distance that is seen more rarely would take too long to measure.
LEAST_SHARE = 0.1


def distance_of(nanoseconds: float) -> str:
    return next(name for name, bound in DISTANCES.items() if nanoseconds < bound)


@dataclass
class Timings:
    """Each burst's microseconds at one distance, by contender and size."""

    bursts: dict[str, dict[int, list[float]]] = field(default_factory=dict)

    def median(self, name: str, size: int) -> float | None:
        values = self.bursts.get(name, {}).get(size)
        return statistics.median(values) if values else None

    def ranking(self, size: int, *prefixes: str) -> list[tuple[float, str]]:
        medians = {name: self.median(name, size) for name in self.bursts}
        return sorted((t, name) for name, t in medians.items() if t and name.startswith(prefixes))

    def best(self, size: int, *prefixes: str) -> float | None:
        return next((microseconds for microseconds, _ in self.ranking(size, *prefixes)), None)


class Survey:
    def __init__(self) -> None:
        self.at = {distance: Timings() for distance in DISTANCES}
        self.seen: Counter[str] = Counter()

    def add(self, name: str, size: int, microseconds: float, before: float, after: float) -> None:
        distance = distance_of(before)
        self.seen[distance] += 1
        if distance == distance_of(after):
            self.at[distance].bursts.setdefault(name, {}).setdefault(size, []).append(microseconds)

    def share(self, distance: str) -> float:
        return self.seen[distance] / self.seen.total()

    def common_distances(self) -> list[str]:
        return [distance for distance in DISTANCES if self.share(distance) >= LEAST_SHARE]

    def bursts(self) -> dict[str, dict[str, dict[int, list[float]]]]:
        return {distance: timings.bursts for distance, timings in self.at.items()}

    def slowest(self, size: int, *prefixes: str) -> float | None:
        """The best set-up's time, at the distance at which that is longest."""
        return max(
            filter(None, (at.best(size, *prefixes) for at in self.at.values())), default=None
        )

    def is_outclassed(self, name: str, size: int, rivals: tuple[str, ...]) -> bool:
        """Whether a rival was far faster at every distance at which this one was timed."""
        pairs = [(at.median(name, size), at.best(size, *rivals)) for at in self.at.values()]
        ratios = [own / best for own, best in pairs if own and best]
        return bool(ratios) and min(ratios) > 1.5
