"""Timed bursts of calls, grouped by how far apart the two CPUs were.

A hypervisor moves virtual CPUs about once a second, which changes a time by up to ten times. So
contenders are compared at the same distance.
"""

import statistics
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Self

from bench.report import size_name

# Upper bounds in nanoseconds. On an EPYC host these are one core, one die, and two dies.
DISTANCES = {"near": 28, "middle": 70, "far": float("inf")}
MOVING = "moving"
ENOUGH = 0.75  # of the contenders at the best-covered distance
DTYPES = ("float32", "bfloat16")
WITH_BLOCKS = ("allgather", "reduce_scatter", "gather", "scatter", "alltoall")
COLLECTIVES = (
    *("allreduce", "reduce", "broadcast", *WITH_BLOCKS),
    *(f"{name}v" for name in WITH_BLOCKS),
    "barrier",
)
PRIVATE, SHARED, BUCKETS = "libddp private", "libddp shared", "libddp buckets"
TITLES = {
    "openmpi": "Open MPI",
    "mpich": "MPICH",
    "intelmpi": "Intel MPI",
    "ucc": "UCC",
    "oneccl": "oneCCL",
    "deepspeed": "DeepSpeed",
    "gloo": "Gloo",
}
RIVALS, MPI = tuple(TITLES), ("openmpi", "mpich", "intelmpi")


def family_of(contender: str) -> str:
    return contender.split()[0]


class Case(NamedTuple):
    collective: str
    dtype: str
    size: int

    def __str__(self) -> str:
        return f"{self.collective} {self.dtype} {self.size}"

    @classmethod
    def parse(cls, text: str) -> Self:
        collective, dtype, size = text.split()
        return cls(collective, dtype, int(size))

    @property
    def title(self) -> str:
        if self.collective == "barrier":
            return self.collective
        return f"{self.collective}, {self.dtype}, {size_name(self.size)}"


class Burst(NamedTuple):
    microseconds: float
    nanoseconds_before: float
    nanoseconds_after: float

    @property
    def distance(self) -> str:
        before, after = (
            next(name for name, bound in DISTANCES.items() if nanoseconds < bound)
            for nanoseconds in self[1:]
        )
        return before if before == after else MOVING


class Time(NamedTuple):
    microseconds: float
    contender: str
    is_comparable: bool  # it was taken at the distance of the others


@dataclass
class Problem:
    contender: str  # or a whole family
    what: str  # a case, or a step such as "installing"
    reason: str
    is_wrong_result: bool = False


@dataclass
class Heat:
    """One case: the microseconds of each burst, by contender and distance."""

    bursts: dict[str, dict[str, list[float]]] = field(default_factory=dict)

    def add(self, contender: str, bursts: list[Burst]) -> None:
        for burst in bursts:
            at = self.bursts.setdefault(contender, {}).setdefault(burst.distance, [])
            at.append(float(f"{burst.microseconds:.4g}"))

    def distance(self) -> str:
        """The farthest at which enough contenders were timed: a core each is the usual case."""
        support = {name: sum(name in at for at in self.bursts.values()) for name in DISTANCES}
        return [name for name in DISTANCES if support[name] >= ENOUGH * max(support.values())][-1]

    def ranking(self, *names: str) -> list[Time]:
        """Of the contenders or families that are named, the fastest first."""
        distance = self.distance()
        return sorted(
            Time(
                statistics.median(at.get(distance) or [t for times in at.values() for t in times]),
                contender,
                distance in at,
            )
            for contender, at in self.bursts.items()
            if contender in names or family_of(contender) in names
        )

    def best(self, *names: str) -> Time | None:
        return next(iter(self.ranking(*names)), None)

    def ratio(self, above: tuple[str, ...], below: tuple[str, ...]) -> float | None:
        numerator, denominator = self.best(*above), self.best(*below)
        if not numerator or not denominator:
            return None
        return numerator.microseconds / denominator.microseconds


@dataclass
class Survey:
    """All that one part found."""

    place: str = ""
    heats: dict[Case, Heat] = field(default_factory=dict)
    unmeasured: set[Case] = field(default_factory=set)  # for lack of time or memory
    problems: list[Problem] = field(default_factory=list)

    def ratio(self, case: Case, above: tuple[str, ...], below: tuple[str, ...]) -> float | None:
        return self.heats[case].ratio(above, below) if case in self.heats else None

    def update(self, later: Self) -> None:
        """A case is replaced whole, so that no ratio mixes two runs."""
        replaced = {case.title for case in later.heats}
        timed = {case.title for case in self.heats}
        again = {(problem.contender, problem.what) for problem in later.problems}
        kept = [
            problem
            for problem in self.problems
            if problem.what not in replaced
            and (problem.contender, problem.what) not in again
            and (problem.what in timed or not timed <= replaced)
        ]
        self.place, self.problems = later.place, kept + later.problems
        self.heats |= later.heats
        self.unmeasured = (self.unmeasured | later.unmeasured) - self.heats.keys()

    def to_json(self) -> dict[str, Any]:
        return {
            "place": self.place,
            "microseconds": {str(case): heat.bursts for case, heat in self.heats.items()},
            "unmeasured": sorted(map(str, self.unmeasured)),
            "problems": [asdict(problem) for problem in self.problems],
        }

    @classmethod
    def from_json(cls, data: Any) -> Self:
        return cls(
            data["place"],
            {Case.parse(case): Heat(bursts) for case, bursts in data["microseconds"].items()},
            set(map(Case.parse, data["unmeasured"])),
            [Problem(**problem) for problem in data["problems"]],
        )
