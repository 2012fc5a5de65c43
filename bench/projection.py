"""Fits the cost model to some runs, checks it on others, and projects it to many hosts."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, replace

from tests.hosts import namespaces

from bench import growth, servers
from bench.cost_model import (
    Costs,
    Job,
    RootCosts,
    cpu_terms,
    fit,
    handout_seconds,
    join_seconds,
    step_seconds,
    work_of,
)
from bench.report import KIB, MIB, Section, number, size_name, table
from bench.workshop import BenchError, Workshop

UNLIMITED, LIMITED = 1e12, 400e6  # bits a second
SMALL, LARGE = 1 * KIB, 24 * MIB
PROJECTED_HOSTS = (16, 64, 256, 1024)
PROJECTED = Job(hosts=0, gradient_bytes=100 * MIB, link_bits=25e9, ranks_of_a_host=8)
DIRECT_HOSTS = 64
MOST_SPARES = 16
JOINS_FITTED, JOINS_CHECKED = (16, 32, 64, 96), (48, 128)


def jobs_of(cpus: int) -> tuple[list[Job], list[Job]]:
    """Those to fit, and those to check: other sizes, links and algorithms."""
    base = Job(hosts=4, gradient_bytes=LARGE, link_bits=UNLIMITED, shared_cpus=cpus)
    sizes = (SMALL, 1 * MIB, 4 * MIB, LARGE)
    fitted = [replace(base, hosts=n, gradient_bytes=size) for n in (2, 4) for size in sizes]
    # Only many spares and few bytes tell the cost of a first slice from that of a byte.
    fitted += [
        replace(base, hosts=n, spares=spares, gradient_bytes=size)
        for n, spares in ((2, 2), (4, MOST_SPARES))
        for size in (16 * KIB, *sizes[1:])
    ]
    limited = replace(base, link_bits=LIMITED)
    checked = [
        replace(base, hosts=3, gradient_bytes=8 * MIB),
        replace(base, hosts=8, gradient_bytes=SMALL),
        replace(base, hosts=8, gradient_bytes=2 * MIB),
        replace(base, hosts=8),
        replace(base, hosts=8, has_relays=True),
        replace(base, spares=2),
        replace(base, spares=4),
        replace(base, hosts=3, spares=12, gradient_bytes=96 * KIB),
        replace(limited, hosts=6),
        replace(limited, spares=2),
        replace(limited, spares=4),
    ]
    return fitted, checked


def measure_job(shop: Workshop, hosts: Sequence[namespaces.Host], job: Job) -> float:
    steps = 3 if job.link_bits == LIMITED else 9 if job.gradient_bytes > 4 * MIB else 41
    program = [
        str(shop.compile_with_libddp("servers", "servers.c")),
        str(job.gradient_bytes // 4),
        str(steps),
    ]
    settings = {"LIBDDP_DIRECT_HOSTS": "1"} if job.has_relays else {}
    with servers.serving(shop, hosts[servers.WORKERS :][: job.spares or 0], []) as addresses:
        strategy = servers.ALLREDUCE if job.spares is None else servers.BYTEPS
        command = [*program, ",".join([f"step={strategy}", *addresses])]
        return servers.run_workers(shop, hosts[: job.hosts], command, **settings)["step"]


def measure_jobs(shop: Workshop, jobs: Sequence[Job]) -> dict[Job, float]:
    found: dict[Job, float] = {}
    for link in (UNLIMITED, LIMITED):
        with namespaces.Cluster() as cluster:
            if link == LIMITED:
                hosts = servers.limited_hosts(cluster, int(link / 1e6))
            else:
                hosts = servers.connected_hosts(cluster, servers.WORKERS + MOST_SPARES)
            found |= {job: measure_job(shop, hosts, job) for job in jobs if job.link_bits == link}
    return found


def name_of(job: Job) -> str:
    way = "allreduce" if job.spares is None else f"BytePS with {job.spares} spares"
    link = f", {job.link_bits / 1e6:.0f} Mbit/s" if job.link_bits == LIMITED else ""
    relays = " through relays" if job.has_relays else ""
    return f"{way}{relays}, {job.hosts} hosts, {size_name(job.gradient_bytes)}{link}"


def projections(costs: Costs, root: RootCosts) -> list[list[str]]:
    def steps(
        title: str, spares: float | None = None, direct: float = DIRECT_HOSTS, bucket: int = 8
    ) -> list[str]:
        jobs = [
            replace(
                PROJECTED,
                hosts=hosts,
                has_relays=hosts > direct,
                spares=None if spares is None else int(spares * hosts),
                bucket_bytes=bucket * MIB,
            )
            for hosts in PROJECTED_HOSTS
        ]
        return [
            title,
            *(f"{number(step_seconds(job, costs) * 1e3)} ({work_of(job).peers})" for job in jobs),
        ]

    def joins(ranks_of_a_host: int) -> list[str]:
        times = [join_seconds(n, ranks_of_a_host, root, costs) for n in PROJECTED_HOSTS]
        return [f"joining, {ranks_of_a_host} on each host", *(number(time * 1e3) for time in times)]

    return [
        steps("allreduce"),
        steps("the same without relays", direct=math.inf),
        steps("the same with relays and one bucket", bucket=100),
        steps("BytePS, half as many spares", spares=0.5),
        steps("BytePS, as many spares", spares=1),
        steps("the same with one bucket", spares=1, bucket=100),
        joins(1),
        joins(PROJECTED.ranks_of_a_host),
    ]


def measure(shop: Workshop) -> Section:
    if obstacle := namespaces.obstacle():
        raise BenchError(f"The projection needs network namespaces: {obstacle}")
    fitted, checked = jobs_of(len(shop.cpus))
    times = measure_jobs(shop, [*fitted, *checked])
    costs = Costs(*fit([cpu_terms(job) for job in fitted], [times[job] for job in fitted]))
    joins = {
        ranks: growth.measure_join(shop, ranks, 1)["cpu_of_rank_0"]
        for ranks in (*JOINS_FITTED, *JOINS_CHECKED)
    }
    # These hosts are one machine's, so rank 0 sends each the list itself.
    admitting = [joins[n] - handout_seconds(1, n, costs) for n in JOINS_FITTED]
    root = RootCosts(*fit([(1, n) for n in JOINS_FITTED], admitting))

    checks = [(name_of(job), times[job], step_seconds(job, costs)) for job in checked]
    checks += [
        (f"rank 0's CPU to join {n} hosts", joins[n], join_seconds(1, n, root, costs))
        for n in JOINS_CHECKED
    ]
    rows = [
        [name, number(time * 1e3), number(model * 1e3), f"{model / time - 1:+.0%}"]
        for name, time, model in checks
    ]
    error = statistics.median(abs(model / time - 1) for _, time, model in checks)
    return Section(
        "## Projection\n\n"
        "Fitted to steps of 2 and 4 workers in network namespaces, a core needs "
        f"{number(costs.small_message * 1e6)} µs for a message that is\n"
        f"waited for, {number(costs.message * 1e6)} µs for one in a stream, and "
        f"{number(costs.byte * 1e9)} ns for a byte. On BytePS's own sockets it needs\n"
        f"{number(costs.first_slice * 1e6)} µs for each bucket and server, and "
        f"{number(costs.socket_byte * 1e9)} ns for a byte. Fitted to joins of "
        f"{min(JOINS_FITTED)} to {max(JOINS_FITTED)} ranks,\n"
        f"rank 0 needs {number(root.start * 1e3)} ms, and {number(root.admission * 1e6)} µs to "
        "admit each rank.\n"
        f"On runs that the model was not fitted to, its median error is {error:.0%}:\n\n"
        + table(["run", "measured, ms", "model, ms", "error"], rows)
        + "\n\n**Projected, not measured:** milliseconds to exchange "
        f"{size_name(PROJECTED.gradient_bytes)} of gradients, with {PROJECTED.ranks_of_a_host} "
        f"ranks\non such cores and {PROJECTED.link_bits / 1e9:.0f} Gbit/s on each host. In "
        "brackets, the other hosts that a rank exchanges data with.\n\n"
        + table(
            ["projected", *(f"{hosts} hosts" for hosts in PROJECTED_HOSTS)],
            projections(costs, root),
        ),
        {
            "steps": [asdict(job) | {"seconds": time} for job, time in times.items()],
            "joins": joins,
            "costs": asdict(costs),
            "root costs": asdict(root),
        },
    )
