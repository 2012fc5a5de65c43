"""Everything that is timed on one host, in each set-up that is tried."""

import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from bench.workshop import Command, Workshop

HARNESS = ("harness.c", "distance.c")
ALLREDUCE = (*HARNESS, "workload_allreduce.c")
COLLECTIVES = (*HARNESS, "workload_collectives.c")
PEERS = ("probe", "openmpi", "mpich", "gloo")

OPEN_MPI_FLAGS = ["--oversubscribe", "--bind-to", "none"]  # the harness pins
OPEN_MPI_COMMON = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    # What it picks on one host, without the search for network hardware.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,sm",
}
OPEN_MPI_SETUPS: dict[str, dict[str, str]] = {
    "default": {},
    "no-single-copy": {"OMPI_MCA_smsc": "^cma"},
    "coll-sm": {"OMPI_MCA_coll_sm_priority": "100"},
    "segmented-ring": {
        "OMPI_MCA_coll_tuned_use_dynamic_rules": "1",
        "OMPI_MCA_coll_tuned_allreduce_algorithm": "segmented_ring",
        "OMPI_MCA_coll_tuned_allreduce_algorithm_segmentsize": "262144",
    },
    "ucx": {
        "OMPI_MCA_pml": "ucx",
        "OMPI_MCA_pml_ucx_tls": "any",
        "OMPI_MCA_pml_ucx_devices": "any",
        "UCX_TLS": "self,sm",
    },
}
MPICH_COMMON = {"UCX_TLS": "self,sm"}
MPICH_SETUPS: dict[str, dict[str, str]] = {
    "default": {},
    "no-single-copy": {"MPIR_CVAR_CH4_CMA_ENABLE": "0"},
}


@dataclass(frozen=True)
class Contender:
    family: str
    setup: str
    command: Command
    variables: Mapping[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.family} {self.setup}"

    def command_for(self, memory_file: str, cpu_pair: str, cases: list[str]) -> Command:
        return [*self.command, self.setup, memory_file, cpu_pair, *cases]


def mpi_contenders(
    shop: Workshop,
    family: str,
    common: dict[str, str],
    setups: dict[str, dict[str, str]],
    workload: Sequence[str] = ALLREDUCE,
) -> Iterator[Contender]:
    program = shop.compile_with_mpi(family, *workload, "contender_mpi.c")
    mpiexec = shop.mpi_prefix(family) / "bin" / "mpiexec"
    flags = OPEN_MPI_FLAGS if family == "openmpi" else []
    for setup, variables in setups.items():
        yield Contender(family, setup, [mpiexec, "-n", "2", *flags, program], common | variables)


def gloo_contenders(shop: Workshop, launcher: Command) -> Iterator[Contender]:
    library = shop.compile("distance.so", ["distance.c"], "-shared", "-fPIC")
    command: Command = [sys.executable, "-m", "bench.ranks.gloo_allreduce", library]
    # Gloo has threads of its own, which may do better if they can use both CPUs.
    for setup in ("pinned", "free"):
        yield Contender("gloo", setup, [*launcher, *command])


def contenders(shop: Workshop, peers: Collection[str]) -> Iterator[Contender]:
    two_ranks: Command = [shop.ddp, "run", "-n", "2"]
    program = shop.compile_with_libddp("libddp", *ALLREDUCE, "contender_libddp.c")
    for setup in ("private", "shared", "buckets"):
        yield Contender("libddp", setup, [*two_ranks, program])
    if "probe" in peers:
        program = shop.compile("probe", [*ALLREDUCE, "contender_probe.c"])
        for setup in ("in-place", "staged"):
            yield Contender("probe", setup, [*two_ranks, program])
    if "openmpi" in peers:
        yield from mpi_contenders(shop, "openmpi", OPEN_MPI_COMMON, OPEN_MPI_SETUPS)
    if "mpich" in peers:
        yield from mpi_contenders(shop, "mpich", MPICH_COMMON, MPICH_SETUPS)
    if "gloo" in peers:
        yield from gloo_contenders(shop, two_ranks)
