"""The targets that the comparisons are held to."""

from collections.abc import Iterator, Sequence

from bench.report import KIB, MIB, Target, size_name
from bench.timings import BUCKETS, MPI, PRIVATE, RIVALS, SHARED, Case, Survey

ANY = 1 << 62
IN_PLACE = "probe in-place"
KINDS = {PRIVATE: "private", SHARED: "shared", BUCKETS: "bucket step"}
PEERS = {"best MPI": MPI, "Open MPI": ("openmpi",), "Gloo": ("gloo",)}
# For the allreduce: a peer, libddp's buffers, the first and the last size, and the least speed-up.
SPEED_UPS: dict[str, Sequence[tuple[str, Sequence[str], int, int, float]]] = {
    "allreduce": (
        ("best MPI", [PRIVATE], 0, 25 * MIB - 1, 1),
        ("best MPI", [PRIVATE], 25 * MIB, ANY, 1.3),
        ("best MPI", [SHARED, BUCKETS], 25 * MIB, 25 * MIB, 3.5),
        ("Gloo", [SHARED, BUCKETS], 25 * MIB, 25 * MIB, 14),
    ),
    "hosts": (
        ("Gloo", [PRIVATE, SHARED], 0, 64 * KIB, 5),
        ("Gloo", [PRIVATE, SHARED], MIB, 25 * MIB, 1.5),
        ("Gloo", [PRIVATE, SHARED], 100 * MIB, ANY, 1),
        ("Open MPI", [PRIVATE, SHARED], MIB, ANY, 1),
    ),
}


def at_least(case: str, ratios: Sequence[float | None], bound: float) -> Target:
    """Judges the lowest ratio. While one is missing, the target can be missed but not met."""
    lowest = min(filter(None, ratios), default=None)
    is_open = None in ratios and (lowest is None or lowest >= bound)
    return Target(case, None if is_open else lowest, "at least", bound)


def span(cases: Sequence[Case]) -> str:
    sizes = [case.size for case in cases]
    return " to ".join(map(size_name, sorted({min(sizes), max(sizes)})))


def speed_ups(part: str, survey: Survey) -> Iterator[Target]:
    timed = [case for case in survey.heats if case[:2] == ("allreduce", "float32")]
    for peer, kinds, first, last, bound in SPEED_UPS.get(part, ()):
        cases = [case for case in timed if first <= case.size <= last]
        for kind in kinds:
            ratios = [survey.ratio(case, PEERS[peer], (kind,)) for case in cases]
            sizes = span(cases) if cases else "from " * (first < last) + size_name(max(first, 8))
            target = f"{part}, {KINDS[kind]}, {sizes}: {peer} / libddp"
            yield at_least(target, ratios, bound)


def limits(survey: Survey) -> Iterator[Target]:
    for size in (25 * MIB, 256 * MIB):
        for kind in (SHARED, BUCKETS):
            ratio = survey.ratio(Case("allreduce", "float32", size), (kind,), (IN_PLACE,))
            case = f"allreduce, {KINDS[kind]}, {size_name(size)}: libddp / in-place probe"
            yield Target(case, ratio, "at most", 1.1)


def targets(part: str, survey: Survey) -> Iterator[Target]:
    yield from speed_ups(part, survey)
    if part == "allreduce":
        yield from limits(survey)
    for kind in (PRIVATE, SHARED):
        if part == "collectives":
            large = [c for c in survey.heats if c.size >= 64 * KIB and c.dtype == "float32"]
            ratios = [survey.ratio(case, MPI, (kind,)) for case in large]
            yield at_least(f"{part}, {KINDS[kind]}, from 64 KiB: best MPI / libddp", ratios, 1)
        ratios = [survey.ratio(case, RIVALS, (kind,)) for case in survey.heats]
        yield at_least(f"{part}, {KINDS[kind]}, every case: best peer / libddp", ratios, 1)
