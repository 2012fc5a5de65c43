"""Everything that is timed, in each set-up that is tried."""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from bench import peers
from bench.network import Network
from bench.programs import build
from bench.workshop import ROOT, BenchError, Command, Workshop, progress

Variables = dict[str, str]
Setups = dict[str, Variables]

OPEN_MPI_FLAGS = ["--oversubscribe", "--bind-to", "none"]  # the harness pins
OPEN_MPI_COMMON = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    # What it picks on one host, without the search for network hardware.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,sm",
}
OPEN_MPI_RING = {
    "OMPI_MCA_coll_tuned_use_dynamic_rules": "1",
    "OMPI_MCA_coll_tuned_allreduce_algorithm": "segmented_ring",
    "OMPI_MCA_coll_tuned_allreduce_algorithm_segmentsize": "262144",
}
MPICH_COMMON = {"UCX_TLS": "self,sm"}
# UCX's own 8 KiB would be a handicap.
UCX_OVER_TCP = {"UCX_TLS": "self,tcp", "UCX_TCP_TX_SEG_SIZE": "256K", "UCX_TCP_RX_SEG_SIZE": "256K"}


@dataclass(frozen=True)
class Layout:
    """Ranks on one host, or two ranks on a host each."""

    ranks: int = 2
    network: Network | None = None

    @property
    def is_crowded(self) -> bool:
        return self.ranks > 2

    def launcher(self, shop: Workshop) -> Command:
        if self.network:
            return self.network.launcher(shop, 1)
        return [shop.ddp, "run", "-n", str(self.ranks)]

    def mpi_launcher(self, prefix: Path, flags: list[str], rank_variable: str) -> Command:
        mpiexec: Command = [prefix / "bin" / "mpiexec", "-n", str(self.ranks), *flags]
        if not self.network:
            return mpiexec
        return [*self.network.prefix, *mpiexec, *self.network.placement(rank_variable, 1)]

    def hydra(self, prefix: Path) -> Command:
        return self.mpi_launcher(prefix, ["-launcher", "fork", "-iface", "lo"], "PMI_RANK")

    def ucx(self) -> Variables:
        if self.network:
            return UCX_OVER_TCP | {"UCX_NET_DEVICES": self.network.interface}
        return {"UCX_TLS": "self,sm"}


@dataclass(frozen=True)
class Contender:
    family: str
    setup: str
    command: Command
    variables: Mapping[str, str] = field(default_factory=dict)
    only_allreduce: bool = False  # its set-up changes nothing else

    @property
    def name(self) -> str:
        return f"{self.family} {self.setup}"


def in_setups(
    family: str, command: Command, common: Variables, setups: Setups
) -> Iterator[Contender]:
    for setup, variables in setups.items():
        yield Contender(family, setup, command, common | variables, setup.endswith("ring"))


def linking(prefix: Path, *libraries: str) -> list[str]:
    return [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", *libraries]


def libddp(shop: Workshop, layout: Layout) -> Iterator[Contender]:
    program = build(shop, "contender_libddp.c", f"-I{ROOT}/include", *linking(shop.build, "-lddp"))
    for setup in ("private", "shared", "buckets"):
        yield Contender("libddp", setup, [*layout.launcher(shop), program], {}, setup == "buckets")


def probe(shop: Workshop, layout: Layout) -> Iterator[Contender]:
    if layout.is_crowded:
        return
    command = [*layout.launcher(shop), build(shop, "contender_probe.c")]
    variables = {"PROBE_ADDRESS": layout.network.first_address} if layout.network else {}
    for setup in ("socket",) if layout.network else ("in-place", "staged"):
        yield Contender("probe", setup, command, variables, only_allreduce=True)


def open_mpi(shop: Workshop, layout: Layout) -> Iterator[Contender]:
    prefix = shop.mpi_prefix("openmpi")
    program = build(shop, "contender_mpi.c", *linking(prefix, "-lmpi"))
    common = OPEN_MPI_COMMON | {"OMPI_MCA_mpi_yield_when_idle": str(int(layout.is_crowded))}
    over_ucx = {f"OMPI_MCA_pml_ucx_{name}": "any" for name in ("tls", "devices")}
    setups: Setups = {
        "default": {},
        "ring": OPEN_MPI_RING,
        "ucx": over_ucx | layout.ucx() | {"OMPI_MCA_pml": "ucx"},
    }
    if layout.network:
        common |= {
            "OMPI_MCA_btl": "self,tcp",
            "OMPI_MCA_btl_tcp_if_include": layout.network.interface,
            # Where the second host's rank can reach mpiexec.
            "PMIX_MCA_ptl_base_if_include": layout.network.interface,
            "PRTE_MCA_prte_if_include": layout.network.interface,
        }
        # No handshake before a segment.
        eager = {f"OMPI_MCA_btl_tcp_{name}": "524288" for name in ("eager_limit", "max_send_size")}
        setups |= {"eager": OPEN_MPI_RING | eager}
    else:
        setups |= {
            "no-single-copy": {"OMPI_MCA_smsc": "^cma"},
            "coll-sm": {"OMPI_MCA_coll_sm_priority": "100"},
        }
    launcher = layout.mpi_launcher(prefix, OPEN_MPI_FLAGS, "OMPI_COMM_WORLD_RANK")
    return in_setups("openmpi", [*launcher, program], common, setups)


def mpich(shop: Workshop, layout: Layout) -> Iterator[Contender]:
    prefix = shop.mpi_prefix("mpich")
    program = build(shop, "contender_mpi.c", "-DYIELD_BY_HOOK", *linking(prefix, "-lmpi"))
    common = layout.ucx()
    setups: Setups = {"default": {}, "own-bfloat16": {}}
    if layout.network:
        common |= {"MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": "ucx"}
    else:
        setups |= {"no-single-copy": {"MPIR_CVAR_CH4_CMA_ENABLE": "0"}}
    launcher = layout.hydra(prefix)
    if layout.is_crowded:  # Hydra gives each rank a session, and Linux yields only within one
        launcher = [prefix / "bin" / "mpiexec.gforker", "-n", str(layout.ranks)]
    return in_setups("mpich", [*launcher, program], common, setups)


def ucc(shop: Workshop, layout: Layout) -> Iterator[Contender]:
    prefix = peers.ucc_prefix(shop)
    program = build(shop, "contender_ucc.c", *linking(prefix, "-lucc"))
    pipeline = "thresh=256K:fragsize=256K:nfrags=2:pdepth=2:parallel"
    setups: Setups = {
        "default": {},
        "ring": {"UCC_TL_UCP_TUNE": "allreduce:@ring"},
        "pipelined": {
            f"UCC_TL_UCP_{name}_KN_PIPELINE": pipeline for name in ("ALLREDUCE_SRA", "REDUCE_SRG")
        },
    }
    common = layout.ucx() | {"UCC_TLS": "ucp", "UCC_LOG_LEVEL": "error"}
    return in_setups("ucc", [*layout.launcher(shop), program], common, setups)


def intel_variables(prefix: Path, layout: Layout) -> Variables:
    variables = {
        "I_MPI_ROOT": str(prefix),
        "I_MPI_PIN": "0",
        "I_MPI_FABRICS": "ofi" if layout.network else "shm",
        "LD_LIBRARY_PATH": str(prefix / "lib"),
        "FI_PROVIDER_PATH": str(prefix / "lib"),
        "FI_PROVIDER": "tcp",
        "FI_TCP_IFACE": layout.network.interface if layout.network else "lo",
    }
    if layout.network:  # its launcher takes the namespaces for one host
        variables |= {"I_MPI_SHM": "off", "I_MPI_COLL_INTRANODE": "pt2pt"}
    if layout.is_crowded:
        variables |= {"I_MPI_THREAD_YIELD": "2", "I_MPI_SPIN_COUNT": "1"}
    return variables


def intel_mpi(shop: Workshop, layout: Layout) -> Iterator[Contender]:
    prefix = peers.intel_mpi_prefix(shop)
    program = build(shop, "contender_mpi.c", *linking(prefix, "-lmpi"))
    setups: Setups = {"default": {}, "own-bfloat16": {}}
    common = intel_variables(prefix, layout)
    return in_setups("intelmpi", [*layout.hydra(prefix), program], common, setups)


def oneccl(shop: Workshop, layout: Layout) -> Iterator[Contender]:
    mpi, prefix = peers.intel_mpi_prefix(shop), peers.oneccl_prefix(shop)
    program = build(shop, "contender_oneccl.cpp", *linking(prefix, "-lccl"))
    common = intel_variables(mpi, layout) | {
        "CCL_ROOT": str(prefix),
        "CCL_ATL_TRANSPORT": "mpi",
        "CCL_KVS_IFACE": layout.network.interface if layout.network else "lo",
        "CCL_WORKER_OFFLOAD": "0",  # a worker thread would need a CPU of its own
        "CCL_LOG_LEVEL": "error",
    }
    if layout.is_crowded:  # it yields only if it has a worker
        cpus = ",".join([shop.cpu_pair] * (layout.ranks // 2))
        common |= {"CCL_WORKER_OFFLOAD": "1", "CCL_WORKER_AFFINITY": cpus}
        common |= {"CCL_YIELD": "sched_yield", "CCL_SPIN_COUNT": "1"}
    setups: Setups = {"default": {}, "ring": {"CCL_ALLREDUCE": "ring"}}
    return in_setups("oneccl", [*layout.hydra(mpi), program], common, setups)


def deepspeed(shop: Workshop, layout: Layout) -> Iterator[Contender]:
    if not layout.network:
        program = build(shop, "contender_deepspeed.c", *peers.deepspeed_libraries(shop))
        yield Contender("deepspeed", "default", [*layout.launcher(shop), program], {}, True)


def gloo(shop: Workshop, layout: Layout) -> Iterator[Contender]:
    peers.torch_version()
    library = build(shop, "contender_python.c", "-shared", "-fPIC", "-Wl,-Bsymbolic-functions")
    command = [*layout.launcher(shop), sys.executable, "-m", "bench.ranks.gloo", library]
    # Gloo has threads of its own, which may do better if they can use both CPUs.
    setups: Setups = {"free": {}} if layout.is_crowded else {"pinned": {}, "free": {}}
    return in_setups("gloo", command, {"GLOO_SOCKET_IFNAME": "lo"}, setups)


FAMILIES: dict[str, Callable[[Workshop, Layout], Iterator[Contender]]] = {
    "probe": probe,
    "openmpi": open_mpi,
    "mpich": mpich,
    "intelmpi": intel_mpi,
    "ucc": ucc,
    "oneccl": oneccl,
    "deepspeed": deepspeed,
    "gloo": gloo,
}
PEERS = tuple(FAMILIES)


def gather(
    shop: Workshop, families: Collection[str], layout: Layout
) -> tuple[list[Contender], dict[str, str]]:
    """Installs and builds what is missing. Also returns why each peer that is absent is."""
    found, absent = list(libddp(shop, layout)), {}
    for family in families:
        try:
            found += FAMILIES[family](shop, layout)
        except BenchError as error:
            progress(f"{family} did not install: {error}")
            absent[family] = str(error)
    return found, absent
