"""Float32 sum allreduce on two ranks: libddp, its peers and the limit."""

import os
import random
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from bench.contenders import Contender, contenders
from bench.report import MIB, Section, Target, number, size_name, table
from bench.timings import Survey
from bench.workshop import BenchError, Workshop, progress, run

Names = tuple[str, ...]  # of contenders, or their beginnings

MPI, GLOO = ("openmpi", "mpich"), ("gloo",)
PRIVATE, SHARED, BUCKETS = ("libddp private",), ("libddp shared",), ("libddp buckets",)
IN_PLACE, STAGED = ("probe in-place",), ("probe staged",)
TIME_COLUMNS: dict[str, Names] = {
    "libddp private": PRIVATE,
    "libddp shared": SHARED,
    "libddp bucket step": BUCKETS,
    "probe in place": IN_PLACE,
    "probe staged": STAGED,
    "Open MPI": ("openmpi",),
    "MPICH": ("mpich",),
    "Gloo": GLOO,
}
RATIO_COLUMNS: dict[str, tuple[Names, Names]] = {
    "best MPI / private": (MPI, PRIVATE),
    "best MPI / shared": (MPI, SHARED),
    "Gloo / shared": (GLOO, SHARED),
    "private / staged probe": (PRIVATE, STAGED),
    "shared / in-place probe": (SHARED, IN_PLACE),
}


@dataclass
class Contest:
    shop: Workshop
    field: list[Contender]
    sizes: Sequence[int]
    survey: Survey

    def time_once(self, contender: Contender, sizes: Sequence[int]) -> None:
        cases = [f"{size}:{min(max(256 * MIB // size, 5), 5000)}" for size in sizes]
        # The ranks' meeting place, and the probe's buffers. It is sparse, and has no name to leak.
        with open(os.memfd_create("bench"), "wb") as memory:
            memory.truncate(sum(2 * size + 4 * MIB for size in sizes) + 8 * MIB)
            path = f"/proc/{os.getpid()}/fd/{memory.fileno()}"
            command = contender.command_for(path, self.shop.cpu_pair, cases)
            output = run(command, contender.variables, timeout=180)
        try:
            for size, *burst in map(str.split, output.splitlines()):
                self.survey.add(contender.name, int(size), *map(float, burst))
        except (TypeError, ValueError):
            raise BenchError(f"Unexpected output from {contender.name}:\n{output}") from None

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
            if (contender.family != "gloo" or size == 25 * MIB)  # slow to start; one target
            and any(self.is_missing(contender, size, distance) for distance in distances)
        ]

    def top_up(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and any(map(self.gaps, self.field)):
            progress(f"allreduce: {sum(len(self.gaps(each)) for each in self.field)} gaps to fill")
            for contender in self.field:
                if time.monotonic() < deadline and (sizes := self.gaps(contender)):
                    # Small sizes pass too quickly for the CPUs to move, so they are repeated.
                    self.time_once(contender, [*sizes, *(s for s in sizes * 3 if s <= 25 * MIB)])

    def entrants(self, names: Names) -> list[Contender]:
        return [contender for contender in self.field if contender.name.startswith(names)]

    def ratio(self, distance: str, size: int, above: Names, below: Names) -> float | None:
        """None unless every set-up that might be the best was timed."""
        if any(self.is_missing(each, size, distance) for each in self.entrants(above + below)):
            return None
        timings = self.survey.at[distance]
        numerator, denominator = timings.best(size, *above), timings.best(size, *below)
        return numerator / denominator if numerator and denominator else None

    def targets(self, distance: str, size: int) -> Iterator[Target]:
        large = size >= 25 * MIB
        goals: list[tuple[str, str, Names, Names, float]]
        goals = [("private", "best MPI / libddp", MPI, PRIVATE, 1.3 if large else 1)]
        for kind, own in (("shared", SHARED), ("bucket step", BUCKETS)):
            if size in (25 * MIB, 256 * MIB):
                goals.append((kind, "libddp / in-place probe", own, IN_PLACE, 1.25))
            if size == 25 * MIB:
                goals.append((kind, "best MPI / libddp", MPI, own, 3.5))
                goals.append((kind, "Gloo / libddp", GLOO, own, 14))
        for kind, title, above, below, bound in goals:
            if self.entrants(above) and self.entrants(below):
                case = f"CPUs {distance} apart, {kind}, {size_name(size)}: {title}"
                value = self.ratio(distance, size, above, below)
                yield Target(case, value, "at most" if below == IN_PLACE else "at least", bound)

    def tables(self, distance: str) -> str:
        timings = self.survey.at[distance]
        columns = {title: names for title, names in TIME_COLUMNS.items() if self.entrants(names)}
        times = [
            [size_name(size), *(number(timings.best(size, *names)) for names in columns.values())]
            for size in self.sizes
        ]
        ratios = [
            [
                size_name(size),
                *(number(self.ratio(distance, size, *pair)) for pair in RATIO_COLUMNS.values()),
                next((name for _, name in timings.ranking(size, *MPI)), "-"),
            ]
            for size in self.sizes
        ]
        return "\n\n".join(
            (
                f"### CPUs {distance} apart ({self.survey.share(distance):.0%} of the bursts)",
                table(["size", *columns], times),
                table(["size", *RATIO_COLUMNS, "best MPI"], ratios),
            )
        )


def measure(
    shop: Workshop, peers: Collection[str], sizes: Sequence[int], rounds: int, top_up: float
) -> Section:
    contest = Contest(shop, list(contenders(shop, peers)), sizes, Survey())
    for round_number in range(1, rounds + 1):
        progress(f"allreduce: round {round_number} of {rounds}")
        # The machine's speed drifts, so nobody keeps a place in the order.
        for contender in random.Random(round_number).sample(contest.field, len(contest.field)):
            contest.time_once(contender, sizes)
    contest.top_up(top_up)

    distances = contest.survey.common_distances()
    introduction = (
        "## Allreduce\n\n"
        f"Float32 sum in place, 2 ranks on CPUs {shop.cpu_pair}, the buffer rewritten before each "
        "call. Median\nmicroseconds at the slower rank; each peer counts with its best set-up for "
        "that size. Calls are\ngrouped by the time that a cache line took between the CPUs, which "
        "a hypervisor changes as it\nmoves them. A dash means that no call fell into that group."
    )
    return Section(
        "\n\n".join((introduction, *map(contest.tables, distances))),
        {distance: timings.bursts for distance, timings in contest.survey.at.items()},
        [target for at in distances for size in sizes for target in contest.targets(at, size)],
    )
