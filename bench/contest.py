"""Times contenders in turn, and compares them only at equal distance between the CPUs."""

import os
import random
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from bench.contenders import Contender
from bench.report import MIB, Target
from bench.timings import Survey
from bench.workshop import BenchError, Workshop, progress, run

Names = tuple[str, ...]  # of contenders, or their beginnings
Case = tuple[str, int]  # a contest's name and a size

MPI, GLOO = ("openmpi", "mpich"), ("gloo",)
PRIVATE, SHARED = ("libddp private",), ("libddp shared",)


class Contest:
    """One collective at several sizes."""

    def __init__(self, field: list[Contender], sizes: Sequence[int]) -> None:
        self.field, self.sizes, self.survey = field, sizes, Survey()

    def calls(self, size: int) -> int:
        return min(max(256 * MIB // size, 5), 5000)

    def is_worth_topping_up(self, contender: Contender, size: int) -> bool:
        return True

    def is_missing(self, contender: Contender, size: int, distance: str) -> bool:
        """Whether a time is lacking that could change a verdict."""
        if self.survey.at[distance].median(contender.name, size):
            return False
        rivals = next((group for group in (MPI, GLOO) if contender.family in group), ())
        return not self.survey.is_outclassed(contender.name, size, rivals)

    def gaps(self, contender: Contender) -> list[int]:
        distances = self.survey.common_distances()
        return [
            size
            for size in self.sizes
            if self.is_worth_topping_up(contender, size)
            and any(self.is_missing(contender, size, distance) for distance in distances)
        ]

    def entrants(self, names: Names) -> list[Contender]:
        return [contender for contender in self.field if contender.name.startswith(names)]

    def ratio(self, distance: str, size: int, above: Names, below: Names) -> float | None:
        """None unless every set-up that might be the best was timed."""
        if any(self.is_missing(each, size, distance) for each in self.entrants(above + below)):
            return None
        timings = self.survey.at[distance]
        numerator, denominator = timings.best(size, *above), timings.best(size, *below)
        return numerator / denominator if numerator and denominator else None

    def lowest_ratio(self, size: int, above: Names, below: Names) -> float | None:
        """Over the common distances at which both sides were timed."""
        ratios = (self.ratio(at, size, above, below) for at in self.survey.common_distances())
        return min(filter(None, ratios), default=None)


def at_least(case: str, ratios: Sequence[float | None], bound: float) -> Target:
    """Judges the lowest ratio. While one is missing, the target can be missed but not met."""
    lowest = min(filter(None, ratios), default=None)
    is_open = None in ratios and (lowest is None or lowest >= bound)
    return Target(case, None if is_open else lowest, "at least", bound)


@dataclass
class Tournament:
    """Contests with one field, so that a contender starts once for all of them."""

    shop: Workshop
    title: str
    contests: Mapping[str, Contest]  # by what the harness takes before a size
    spans_hosts: bool = False

    @contextmanager
    def meeting_place(self, size: int) -> Iterator[str]:
        """A sparse file for the harness and the probe. With no name, it cannot leak."""
        if self.spans_hosts:  # from whose namespaces our descriptors cannot be opened
            with tempfile.NamedTemporaryFile(dir="/dev/shm", prefix="libddp-bench-") as named:
                named.truncate(size)
                yield named.name
            return
        with open(os.memfd_create("bench"), "wb") as memory:
            memory.truncate(size)
            yield f"/proc/{os.getpid()}/fd/{memory.fileno()}"

    def time_once(self, contender: Contender, cases: Sequence[Case]) -> None:
        named = {f"{name}{size}": (self.contests[name], size) for name, size in cases}
        words = [f"{name}{size}:{self.contests[name].calls(size)}" for name, size in cases]
        with self.meeting_place(sum(2 * size + 4 * MIB for _, size in cases) + 8 * MIB) as path:
            command = contender.command_for(path, self.shop.cpu_pair, words)
            output = run(command, contender.variables, timeout=180)
        try:
            for case, *burst in map(str.split, output.splitlines()):
                contest, size = named[case]
                contest.survey.add(contender.name, size, *map(float, burst))
        except (KeyError, TypeError, ValueError):
            raise BenchError(f"Unexpected output from {contender.name}:\n{output}") from None

    def gaps(self, contender: Contender) -> list[Case]:
        contests = self.contests.items()
        return [(name, size) for name, contest in contests for size in contest.gaps(contender)]

    def top_up(self, field: list[Contender], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and (count := sum(len(self.gaps(c)) for c in field)):
            progress(f"{self.title}: {count} gaps to fill")
            for contender in field:
                if time.monotonic() < deadline and (cases := self.gaps(contender)):
                    # Small sizes pass too quickly for the CPUs to move, so they are repeated.
                    repeats = 3 if len(cases) <= 12 else 0
                    small = [case for case in cases if case[1] <= 25 * MIB]
                    self.time_once(contender, cases + small * repeats)

    def play(self, rounds: int, top_up_seconds: float) -> None:
        field = next(iter(self.contests.values())).field
        cases = [(name, size) for name, contest in self.contests.items() for size in contest.sizes]
        for round_number in range(1, rounds + 1):
            progress(f"{self.title}: round {round_number} of {rounds}")
            # The machine's speed drifts, so nobody keeps a place in the order.
            for contender in random.Random(round_number).sample(field, len(field)):
                self.time_once(contender, cases)
        self.top_up(field, top_up_seconds)
