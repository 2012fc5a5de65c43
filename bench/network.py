"""Two hosts on one machine, and the bytes that an allreduce sends between them."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tests.hosts import namespaces

from bench.report import MIB, Section, Target, size_name, table
from bench.workshop import Command, Workshop, run

FIRST_ADDRESS = "10.1.0.1"
COUNTED_SIZES = (MIB, 25 * MIB)
COUNTED_CALLS = 10
# libddp avoids BBR by itself. This gives the peers the same advantage.
CONGESTION = "/proc/sys/net/ipv4/tcp_congestion_control"
NO_BBR = f"if grep -q bbr {CONGESTION}; then echo reno >{CONGESTION}; fi"


@dataclass(frozen=True)
class Network:
    description: str
    interface: str
    hosts: tuple[namespaces.Host, ...] = ()  # none on loopback

    @property
    def first_address(self) -> str:
        return FIRST_ADDRESS if self.hosts else "127.0.0.1"

    @property
    def prefix(self) -> Command:
        """Runs a launcher on the first host."""
        return self.hosts[0].prefix if self.hosts else []

    def placement(self, rank_variable: str, ranks_per_host: int) -> Command:
        """Between that launcher and its program: moves the later ranks to the second host."""
        if not self.hosts:
            return []
        # They are in the hosts' user namespace already, and cannot enter it again.
        enter = [word for word in self.hosts[1].prefix if word != "--user"]
        script = f'[ "${rank_variable}" -lt {ranks_per_host} ] || exec {shlex.join(enter)} "$@"'
        return ["sh", "-c", script + '; exec "$@"', "place"]

    def launcher(self, shop: Workshop, ranks_per_host: int) -> Command:
        variables = {
            "LIBDDP_HOST_RANKS": ranks_per_host,
            "LIBDDP_INTERFACE": self.interface,
            "GLOO_SOCKET_IFNAME": self.interface,
        }
        if self.hosts:
            variables |= {"MASTER_ADDR": FIRST_ADDRESS, "LIBDDP_ADDRESS": f"{FIRST_ADDRESS}:29400"}
        return [
            *self.prefix,
            *(shop.ddp, "run", "-n", str(2 * ranks_per_host)),
            *self.placement("RANK", ranks_per_host),
            *("env", *(f"{name}={value}" for name, value in variables.items())),
        ]

    def bytes_on_wire(self) -> int:
        """In both directions so far, as the kernel counts them, with the headers of TCP."""
        folder = f"/sys/class/net/{self.interface}/statistics"
        return sum(map(int, self.hosts[0].run(f"cat {folder}/[rt]x_bytes").split()))


@contextmanager
def two_hosts(loopback: bool) -> Iterator[Network]:
    if loopback or namespaces.obstacle():
        yield Network("on loopback", "lo")
        return
    with namespaces.Cluster() as cluster:
        first, second = cluster.add_host("a"), cluster.add_host("b")
        cluster.connect("eth0", {first: [f"{FIRST_ADDRESS}/24"], second: ["10.1.0.2/24"]})
        for host in (first, second):
            host.run(NO_BBR)
        yield Network("between network namespaces", "eth0", (first, second))


def run_allreduces(shop: Workshop, network: Network, size: int, calls: int) -> tuple[int, int]:
    """The bytes of one call as libddp counts them, and of the whole job as the kernel does."""
    before = network.bytes_on_wire() if network.hosts else 0
    options = f"--memory private --sizes {size} --calls {calls} --format json"
    output = run([*network.launcher(shop, 2), shop.ddp, "bench", *options.split()])
    [row] = json.loads(output)["results"]
    return row["network_bytes"], network.bytes_on_wire() - before if network.hosts else 0


def count_bytes(shop: Workshop, network: Network, size: int) -> dict[str, float]:
    """Over the least that is possible, which is the buffer once in each direction."""
    counted, of_short_job = run_allreduces(shop, network, size, 1)
    found = {"by libddp": counted / (2 * size)}
    if network.hosts:
        _, of_long_job = run_allreduces(shop, network, size, 1 + COUNTED_CALLS)
        found["by the kernel"] = (of_long_job - of_short_job) / COUNTED_CALLS / (2 * size)
    return found


def measure_bytes(shop: Workshop, loopback: bool) -> Section:
    with two_hosts(loopback) as network:
        found = {size_name(size): count_bytes(shop, network, size) for size in COUNTED_SIZES}
    rows = [[size, *(f"{ratio:.4f}" for ratio in row.values())] for size, row in found.items()]
    return Section(
        "## Bytes between hosts\n\n"
        f"In an allreduce of 2 hosts of 2 ranks {network.description}, over the minimum.\n\n"
        + table(["size", *(f"counted {by}" for by in next(iter(found.values())))], rows),
        found,
        [
            Target(f"bytes between 2x2 ranks, {size}", max(row.values()), "at most", 1.05)
            for size, row in found.items()
        ],
    )
