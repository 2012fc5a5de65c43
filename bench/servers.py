"""BytePS against the allreduce on limited links, and the load of a parameter server's shards."""

import re
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.hosts import namespaces

from bench.report import MIB, Section, Target, number, size_name, table
from bench.workshop import BenchError, Workshop, figures, run

WORKERS, SPARES = 4, 4
MEGABITS, GRADIENT_BYTES, STEPS = 200, 24 * MIB, 5
ALLREDUCE, PARAMETER_SERVER, BYTEPS = 0, 3, 4
GOALS = {4: 1.3, 2: 1.15}  # by the number of spares
PIECE_BYTES = ("16K", "32K", "64K")  # tried beside the allreduce's own choice
LOAD_CASE = "parameter server: busiest over idlest server"


def gradients_per_link(spares: int) -> float:
    """What each link carries each way in BytePS. Without spares it is the allreduce's least."""
    return 2 * WORKERS * (WORKERS - 1) / (WORKERS**2 + spares * WORKERS - 2 * spares)


def speed_case(spares: int) -> str:
    return f"BytePS with {spares} spares, over allreduce"


def connected_hosts(cluster: namespaces.Cluster, count: int) -> list[namespaces.Host]:
    hosts = [cluster.add_host(f"h{index}") for index in range(count)]
    cluster.connect("eth0", {host: [f"10.1.0.{n}/24"] for n, host in enumerate(hosts, 1)})
    return hosts


def limited_hosts(cluster: namespaces.Cluster, megabits: int) -> list[namespaces.Host]:
    hosts = connected_hosts(cluster, WORKERS + SPARES)
    for host in hosts:
        host.limit("eth0", megabits)
        host.limit_incoming("eth0", megabits)
    return hosts


@contextmanager
def serving(
    shop: Workshop, spares: Sequence[namespaces.Host], loads: list[int]
) -> Iterator[list[str]]:
    """Gives the servers' addresses. At the end, `loads` gets the bytes that each has moved."""
    addresses = [f"10.1.0.{WORKERS + n}:7000" for n in range(1, len(spares) + 1)]
    with ExitStack() as stack:
        servers = []
        for host, address in zip(spares, addresses, strict=True):
            command = [*host.prefix, "env", "LIBDDP_TOKEN=bench", str(shop.ddp), "serve"]
            server = subprocess.Popen([*command, "--address", address], stdout=subprocess.PIPE)
            servers.append(stack.enter_context(server))
            stack.callback(server.terminate)
        yield addresses
        for server in servers:
            server.terminate()
            counts = re.findall(rb"Bytes \w+: (\d+)", server.communicate()[0])
            if len(counts) != 2:
                raise BenchError("A server has not reported its load.")
            loads.append(sum(map(int, counts)))


def run_workers(
    shop: Workshop, hosts: Sequence[namespaces.Host], program: Sequence[str | Path], **settings: str
) -> dict[str, float]:
    # They are in the hosts' user namespace already, and cannot enter it again.
    enters = [shlex.join(word for word in host.prefix if word != "--user") for host in hosts]
    cases = "".join(f'{rank}) exec {enter} "$@";; ' for rank, enter in enumerate(enters))
    placement = ["sh", "-c", f"case $RANK in {cases}esac", "place"]
    variables = {"LIBDDP_TOKEN": "bench", "LIBDDP_ADDRESS": "10.1.0.1:29400", "LIBDDP_SPIN": "0"}
    launcher = [*hosts[0].prefix, str(shop.ddp), "run", "-n", str(len(hosts))]
    return figures(run([*launcher, *placement, *program], variables | settings))


def measure(
    shop: Workshop,
    loopback: bool,
    megabits: int = MEGABITS,
    size: int = GRADIENT_BYTES,
    steps: int = STEPS,
) -> Section:
    if loopback or namespaces.obstacle():  # there are no links of our own to limit
        unmeasured = [Target(speed_case(k), None, "at least", goal) for k, goal in GOALS.items()]
        return Section("", None, [*unmeasured, Target(LOAD_CASE, None, "at most", 1.05)])
    program = [str(shop.compile_with_libddp("servers", "servers.c")), str(size // 4), str(steps)]
    loads: list[int] = []
    with namespaces.Cluster() as cluster:
        hosts = limited_hosts(cluster, megabits)
        workers, spares = hosts[:WORKERS], hosts[WORKERS:]
        with serving(shop, spares, []) as addresses:
            sets = [",".join([f"byteps-{k}={BYTEPS}", *addresses[:k]]) for k in (0, *GOALS)]
            found = run_workers(shop, workers, [*program, f"allreduce={ALLREDUCE}", *sets])
        for piece in PIECE_BYTES:
            command = [*program, f"allreduce={ALLREDUCE}"]
            tuned = run_workers(shop, workers, command, LIBDDP_PIECE_BYTES=piece)["allreduce"]
            found |= {f"allreduce {piece}": tuned, "allreduce": min(tuned, found["allreduce"])}
        with serving(shop, spares, loads) as addresses:
            served = ",".join([f"server={PARAMETER_SERVER}", *addresses])
            found |= run_workers(shop, workers, [*program, served])

    ways = {"allreduce": ("allreduce", gradients_per_link(0))}
    ways |= {f"byteps-{k}": (f"BytePS, {k} spares", gradients_per_link(k)) for k in (0, 2, 4)}
    ways["server"] = (f"parameter server, {SPARES} dedicated", 2)  # first up, then down
    once = size * 8 / (megabits * 1e6)
    rows = [
        [
            title,
            number(found[way] * 1e3),
            number(copies * once * 1e3),
            f"{found['allreduce'] / found[way]:.2f}",
            f"{gradients_per_link(0) / copies:.2f}",
        ]
        for way, (title, copies) in ways.items()
    ]
    spread = max(loads) / min(loads)
    return Section(
        "## Servers\n\n"
        f"A step of {size_name(size)} of float32 gradients on {WORKERS} workers. Each host is a "
        f"network namespace with\n{megabits} Mbit/s each way. The limit counts the gradients' "
        "bytes alone. The allreduce has the best of its\npiece sizes.\n\n"
        + table(["strategy", "ms", "limit, ms", "over allreduce", "in theory"], rows)
        + f"\n\nThe busiest parameter server moved {spread:.4f} times the bytes of the idlest.",
        found | {"server bytes": loads},
        [
            *(
                Target(speed_case(k), found["allreduce"] / found[f"byteps-{k}"], "at least", goal)
                for k, goal in GOALS.items()
            ),
            Target(LOAD_CASE, spread, "at most", 1.05),
        ],
    )
