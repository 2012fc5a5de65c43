"""Float32 sum allreduce between two hosts over TCP: libddp, Open MPI's own TCP, and Gloo."""

from collections.abc import Collection, Iterator, Sequence

from bench.contenders import (
    ALLREDUCE,
    OPEN_MPI_COMMON,
    OPEN_MPI_FLAGS,
    OPEN_MPI_SETUPS,
    Contender,
    gloo_contenders,
)
from bench.contest import GLOO, MPI, PRIVATE, SHARED, Contest, Names, Tournament, at_least
from bench.network import Network, two_hosts
from bench.report import KIB, MIB, Section, Target, number, size_name, table
from bench.workshop import Command, Workshop

TCP_SETUPS: dict[str, dict[str, str]] = {
    "default": {},
    "segmented-ring": OPEN_MPI_SETUPS["segmented-ring"],
    # No handshake before a segment.
    "eager-ring": OPEN_MPI_SETUPS["segmented-ring"]
    | {f"OMPI_MCA_btl_tcp_{name}": "524288" for name in ("eager_limit", "max_send_size")},
}
LIBDDP = {"private": PRIVATE, "shared": SHARED}
PEERS = {"Open MPI": MPI, "Gloo": GLOO}
# A peer, the first and the last size, and the least speed-up over it.
GOALS = (
    ("Gloo", 0, 64 * KIB, 5),
    ("Gloo", MIB, 25 * MIB, 1.5),
    ("Gloo", 25 * MIB + 1, float("inf"), 1),
    ("Open MPI", MIB, float("inf"), 1),
)


class TcpContest(Contest):
    def calls(self, size: int) -> int:
        return min(max(64 * MIB // size, 5), 2000)


def open_mpi_contenders(shop: Workshop, network: Network) -> Iterator[Contender]:
    program = shop.compile_with_mpi("openmpi", *ALLREDUCE, "contender_mpi.c")
    mpiexec = shop.mpi_prefix("openmpi") / "bin" / "mpiexec"
    command: Command = [*network.prefix, mpiexec, "-n", "2", *OPEN_MPI_FLAGS]
    variables = OPEN_MPI_COMMON | {
        "OMPI_MCA_btl": "self,tcp",
        "OMPI_MCA_btl_tcp_if_include": network.interface,
        # Where the second host's rank can reach mpiexec.
        "PMIX_MCA_ptl_base_if_include": network.interface,
        "PRTE_MCA_prte_if_include": network.interface,
    }
    on_hosts = network.placement("OMPI_COMM_WORLD_RANK", 1)
    for setup, tuning in TCP_SETUPS.items():
        yield Contender("openmpi", setup, [*command, *on_hosts, program], variables | tuning)


def contenders(shop: Workshop, peers: Collection[str], network: Network) -> Iterator[Contender]:
    launcher = network.launcher(shop, 1)
    program = shop.compile_with_libddp("libddp", *ALLREDUCE, "contender_libddp.c")
    for setup in LIBDDP:
        yield Contender("libddp", setup, [*launcher, program])
    if "openmpi" in peers:
        yield from open_mpi_contenders(shop, network)
    if "gloo" in peers:
        yield from gloo_contenders(shop, launcher)


def times_and_ratios(contest: Contest, peers: dict[str, Names]) -> str:
    """Times at the most common distance, and ratios at the worst one."""
    timings = contest.survey.at[max(contest.survey.common_distances(), key=contest.survey.share)]
    rows = [
        [
            size_name(size),
            *(number(timings.best(size, *names)) for names in (LIBDDP | peers).values()),
            *(
                " / ".join(number(contest.lowest_ratio(size, peer, own)) for own in LIBDDP.values())
                for peer in peers.values()
            ),
        ]
        for size in contest.sizes
    ]
    return table(["size", *LIBDDP, *peers, *(f"{peer} / libddp" for peer in peers)], rows)


def targets(contest: Contest, peers: dict[str, Names]) -> Iterator[Target]:
    for peer, first, last, bound in GOALS:
        sizes = [size for size in contest.sizes if first <= size <= last and peer in peers]
        for kind, own in LIBDDP.items() if sizes else ():
            span = " to ".join(map(size_name, sorted({sizes[0], sizes[-1]})))
            ratios = [contest.lowest_ratio(size, peers[peer], own) for size in sizes]
            yield at_least(f"2 hosts, {kind}, {span}: {peer} / libddp", ratios, bound)


def measure(
    shop: Workshop,
    peers: Collection[str],
    sizes: Sequence[int],
    rounds: int,
    top_up: float,
    loopback: bool,
) -> Section:
    with two_hosts(loopback) as network:
        contest = TcpContest(list(contenders(shop, peers, network)), sizes)
        Tournament(shop, "hosts", {"": contest}, spans_hosts=True).play(rounds, top_up)
    present = {peer: names for peer, names in PEERS.items() if contest.entrants(names)}
    return Section(
        "## Allreduce between two hosts\n\n"
        f"Float32 sum in place, one rank a host, over TCP {network.description}.\nMedian "
        "microseconds at the slower rank, at the most common distance between the CPUs; each "
        "peer\ncounts with its best set-up. Ratios are for private / shared buffers, at the "
        "distance that is worst\nfor libddp.\n\n" + times_and_ratios(contest, present),
        {"path": network.description, "bursts": contest.survey.bursts()},
        list(targets(contest, present)),
    )
