"""Every collective on two ranks of one host: libddp against the best MPI."""

from collections.abc import Collection, Iterator, Sequence

from bench.contenders import (
    COLLECTIVES,
    MPICH_COMMON,
    MPICH_SETUPS,
    OPEN_MPI_COMMON,
    OPEN_MPI_SETUPS,
    Contender,
    mpi_contenders,
)
from bench.contest import MPI, PRIVATE, SHARED, Contest, Tournament, at_least
from bench.report import KIB, MIB, Section, number, size_name, table
from bench.workshop import Workshop

WITH_BLOCKS = ("allgather", "reduce_scatter", "gather", "scatter", "alltoall")
NAMES = ("allreduce", "reduce", "broadcast", *WITH_BLOCKS, *(f"{name}v" for name in WITH_BLOCKS))
KINDS = {"private": PRIVATE, "shared": SHARED}


class ShortContest(Contest):
    def calls(self, size: int) -> int:
        return min(max(32 * MIB // size, 5), 300)


def contenders(shop: Workshop, peers: Collection[str]) -> Iterator[Contender]:
    program = shop.compile_with_libddp("libddp", *COLLECTIVES, "contender_libddp.c")
    for kind in KINDS:
        yield Contender("libddp", kind, [shop.ddp, "run", "-n", "2", program])
    if "openmpi" in peers:
        yield from mpi_contenders(shop, "openmpi", OPEN_MPI_COMMON, OPEN_MPI_SETUPS, COLLECTIVES)
    if "mpich" in peers:
        yield from mpi_contenders(shop, "mpich", MPICH_COMMON, MPICH_SETUPS, COLLECTIVES)


def cell(contest: Contest, size: int) -> str:
    if contest.entrants(MPI):
        return " / ".join(number(contest.lowest_ratio(size, MPI, own)) for own in KINDS.values())
    return " / ".join(number(contest.survey.slowest(size, *own)) for own in KINDS.values())


def measure(
    shop: Workshop, peers: Collection[str], sizes: Sequence[int], rounds: int, top_up: float
) -> Section:
    field = list(contenders(shop, peers))
    contests = {name: ShortContest(field, sizes) for name in NAMES}
    by_prefix = {f"{name}:": contest for name, contest in contests.items()}
    Tournament(shop, "collectives", by_prefix).play(rounds, top_up)

    has_peers = bool(contests["allreduce"].entrants(MPI))
    judged = [size for size in sizes if size >= 64 * KIB and has_peers]
    rows = [[name, *(cell(each, size) for size in sizes)] for name, each in contests.items()]
    return Section(
        "## Collectives on one host\n\n"
        + ("The best MPI's time over libddp's" if has_peers else "libddp's microseconds")
        + ", with private / shared buffers, by the size of a block.\n"
        "Float32, 2 ranks, out of place, "
        "at the distance between the CPUs that is worst for libddp. In the forms\nwith counts, "
        "blocks are half and one and a half times the size.\n\n"
        + table(["collective", *map(size_name, sizes)], rows),
        {name: contest.survey.bursts() for name, contest in contests.items()},
        [
            at_least(
                f"{name} from 64 KiB, either buffer: best MPI / libddp",
                [contest.lowest_ratio(size, MPI, own) for size in judged for own in KINDS.values()],
                1,
            )
            for name, contest in contests.items()
            if judged
        ],
    )
