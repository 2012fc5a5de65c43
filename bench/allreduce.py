"""Float32 sum allreduce on two ranks: libddp, its peers and the limit."""

import os
import random
import statistics
from collections.abc import Collection, Iterator, Sequence

from bench.contenders import Contender, contenders
from bench.report import MIB, Section, Target, number, size_name, table
from bench.workshop import BenchError, Workshop, figures, progress, run

MPI = ("openmpi", "mpich")
COLUMNS = {
    "libddp private": ("libddp private",),
    "libddp shared": ("libddp shared",),
    "libddp bucket step": ("libddp buckets",),
    "probe in place": ("probe in-place",),
    "probe staged": ("probe staged",),
    "Open MPI": ("openmpi",),
    "MPICH": ("mpich",),
    "Gloo": ("gloo",),
}


class Times:
    """Microseconds by contender and size, one value for each round."""

    def __init__(self) -> None:
        self.rounds: dict[str, dict[int, list[float]]] = {}

    def add(self, name: str, size: int, microseconds: float) -> None:
        self.rounds.setdefault(name, {}).setdefault(size, []).append(microseconds)

    def fastest(self, size: int, *prefixes: str) -> str | None:
        names = [name for name in self.rounds if name.startswith(prefixes)]
        return min(names, key=lambda name: self.median(name, size), default=None)

    def median(self, name: str, size: int) -> float:
        return statistics.median(self.rounds[name][size])

    def best(self, size: int, *prefixes: str) -> float | None:
        name = self.fastest(size, *prefixes)
        return None if name is None else self.median(name, size)


def time_once(shop: Workshop, contender: Contender, sizes: Sequence[int]) -> dict[str, float]:
    cases = [f"{size}:{min(max(512 * MIB // size, 5), 5000)}" for size in sizes]
    # The ranks' meeting place, and the probe's buffers. It is sparse, and has no name to leak.
    with open(os.memfd_create("bench"), "wb") as memory:
        memory.truncate(sum(2 * size + 4 * MIB for size in sizes) + 8 * MIB)
        path = f"/proc/{os.getpid()}/fd/{memory.fileno()}"
        command = contender.command_for(path, shop.cpu_pair, cases)
        found = figures(run(command, contender.variables, timeout=180))
    if found.keys() != set(map(str, sizes)):
        raise BenchError(f"{contender.name} did not report every size.")
    return found


def targets_at(times: Times, size: int) -> Iterator[Target]:
    mpi, gloo = times.best(size, *MPI), times.best(size, "gloo")
    probe = times.best(size, "probe in-place")
    if mpi:
        speed = mpi / times.median("libddp private", size)
        case = f"private, {size_name(size)}: best MPI / libddp"
        yield Target(case, speed, "at least", 1.3 if size >= 25 * MIB else 1)
    for setup, label in (("shared", "shared"), ("buckets", "bucket step")):
        own, case = times.median(f"libddp {setup}", size), f"{label}, {size_name(size)}"
        if probe and size in (25 * MIB, 256 * MIB):
            yield Target(f"{case}: libddp / in-place probe", own / probe, "at most", 1.25)
        if mpi and size == 25 * MIB:
            yield Target(f"{case}: best MPI / libddp", mpi / own, "at least", 3.5)
        if gloo and size == 25 * MIB:
            yield Target(f"{case}: Gloo / libddp", gloo / own, "at least", 14)


def times_table(times: Times, sizes: Sequence[int]) -> str:
    columns = {title: names for title, names in COLUMNS.items() if times.best(sizes[0], *names)}
    rows = [
        [size_name(size), *(number(times.best(size, *names) or 0) for names in columns.values())]
        for size in sizes
    ]
    return table(["size", *columns], rows)


def ratios_table(times: Times, sizes: Sequence[int]) -> str:
    def ratio(size: int, above: tuple[str, ...], below: str) -> str:
        numerator, denominator = times.best(size, *above), times.best(size, below)
        return f"{numerator / denominator:.2f}" if numerator and denominator else "-"

    def spread(size: int) -> str:
        values = times.rounds["libddp private"][size]
        return f"{max(values) / min(values):.2f}"

    ratios = {
        "best MPI / private": (MPI, "libddp private"),
        "best MPI / shared": (MPI, "libddp shared"),
        "Gloo / shared": (("gloo",), "libddp shared"),
        "private / staged probe": (("libddp private",), "probe staged"),
        "shared / in-place probe": (("libddp shared",), "probe in-place"),
    }
    rows = [
        [
            size_name(size),
            *(ratio(size, *pair) for pair in ratios.values()),
            spread(size),
            times.fastest(size, *MPI) or "-",
        ]
        for size in sizes
    ]
    return table(["size", *ratios, "private: worst / best round", "best MPI"], rows)


def measure(shop: Workshop, peers: Collection[str], sizes: Sequence[int], rounds: int) -> Section:
    field, times = list(contenders(shop, peers)), Times()
    for round_number in range(1, rounds + 1):
        progress(f"allreduce: round {round_number} of {rounds}")
        # The machine's speed drifts, so nobody keeps a place in the order.
        for contender in random.Random(round_number).sample(field, len(field)):
            for size, microseconds in time_once(shop, contender, sizes).items():
                times.add(contender.name, int(size), microseconds)
    markdown = (
        "## Allreduce\n\n"
        f"Float32 sum in place, 2 ranks on CPUs {shop.cpu_pair}, the buffer rewritten before each "
        f"call.\nMicroseconds at the slower rank: the median over the calls, then over {rounds} "
        "round(s).\nEach peer counts with its best set-up for that size.\n\n"
        f"{times_table(times, sizes)}\n\n{ratios_table(times, sizes)}"
    )
    targets = [target for size in sizes for target in targets_at(times, size)]
    return Section(markdown, times.rounds, sorted(targets, key=lambda t: t.case.split(",")[0]))
