"""Float32 sum allreduce on two ranks: libddp, its peers and the limit."""

from collections.abc import Collection, Iterator, Sequence

from bench.contenders import Contender, contenders
from bench.contest import GLOO, MPI, PRIVATE, SHARED, Contest, Names, Tournament
from bench.report import MIB, Section, Target, number, size_name, table
from bench.workshop import Workshop

BUCKETS = ("libddp buckets",)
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


class AllreduceContest(Contest):
    def is_worth_topping_up(self, contender: Contender, size: int) -> bool:
        return contender.family != "gloo" or size == 25 * MIB  # slow to start; one target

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
    contest = AllreduceContest(list(contenders(shop, peers)), sizes)
    Tournament(shop, "allreduce", {"": contest}).play(rounds, top_up)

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
        contest.survey.bursts(),
        [target for at in distances for size in sizes for target in contest.targets(at, size)],
    )
