"""The time of a step's exchange and of joining, from the messages and bytes that libddp sends.

It follows src/engine/p2p/plan.c and src/train/server/partition.c. Three costs are measured.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from bench.report import KIB, MIB

EXCHANGES_OF_A_STEP = 4  # small ones, beside one opening for each bucket
WIRE_OVERHEAD = 1514 / 1448  # Ethernet, IP and TCP, in frames of the usual size
SLICE_BYTES = 32 * KIB


@dataclass(frozen=True)
class Job:
    hosts: int
    gradient_bytes: int
    link_bits: float  # a second, each way
    spares: int | None = None  # BytePS with that many; None for the allreduce
    has_relays: bool = False
    ranks_of_a_host: int = 1
    bucket_bytes: int = 8 * MIB
    shared_cpus: int | None = None  # if all hosts are one machine's; else each rank has a core


@dataclass(frozen=True)
class Costs:
    """Seconds of a core."""

    small_message: float  # that is sent, and received by a rank which waits for it
    message: float  # in a stream of them
    byte: float


@dataclass(frozen=True)
class Work:
    """What a host sends in a step, and to how many others."""

    small_messages: float
    messages: float
    bytes: float
    peers: int


def allreduce_work(job: Job, buckets: int, small_messages: float) -> Work:
    groups = math.isqrt(job.hosts) if job.has_relays else 1
    in_a_group = math.ceil(job.hosts / groups)
    share = job.gradient_bytes / buckets / job.hosts / job.ranks_of_a_host
    fitting = 4 * MIB / (in_a_group + groups - 1 + job.ranks_of_a_host)
    piece = min(max(share, 32 * KIB), 256 * KIB, fitting)
    pieces = math.ceil(job.gradient_bytes / buckets / piece)
    # The busiest host relays its share of the pieces, and owns one at least.
    relayed, owned = math.ceil(pieces / in_a_group), math.ceil(pieces / job.hosts)
    sent = pieces - owned + relayed * (in_a_group - 1) + owned * (groups - 1)
    volume = sent / pieces * job.gradient_bytes
    return Work(small_messages, buckets * sent, volume, in_a_group + groups - 2)


def byteps_work(job: Job, spares: int, buckets: int, small_messages: float) -> Work:
    workers = job.hosts
    copies = 2 * workers * (workers - 1) / (workers**2 + spares * workers - 2 * spares)
    servers = spares if spares >= workers else spares + workers
    slices = max(buckets * servers, job.gradient_bytes / SLICE_BYTES)
    return Work(small_messages, copies * slices, copies * job.gradient_bytes, servers)


def work_of(job: Job) -> Work:
    buckets = math.ceil(job.gradient_bytes / job.bucket_bytes)
    doublings = job.hosts.bit_length() - 1
    steps = doublings + (2 if job.hosts > 1 << doublings else 0)
    small_messages = (EXCHANGES_OF_A_STEP + buckets) * steps
    if job.spares is None:
        return allreduce_work(job, buckets, small_messages)
    return byteps_work(job, job.spares, buckets, small_messages)


def cpu_terms(job: Job) -> tuple[float, float, float]:
    """What each of the Costs is multiplied by."""
    work = work_of(job)
    if job.shared_cpus is None:
        # A host's ranks share the allreduce's pieces, but only one of them talks to the servers.
        cores = job.ranks_of_a_host if job.spares is None else 1
        return work.small_messages, work.messages / cores, work.bytes / cores
    crowding = max(1, (job.hosts + (job.spares or 0)) / job.shared_cpus)
    return work.small_messages * crowding, work.messages * crowding, work.bytes * crowding


def step_seconds(job: Job, costs: Costs) -> float:
    small_messages, messages, volume = cpu_terms(job)
    on_the_wire = work_of(job).bytes * 8 * WIRE_OVERHEAD / job.link_bits
    in_the_cpu = messages * costs.message + volume * costs.byte
    return small_messages * costs.small_message + max(on_the_wire, in_the_cpu)


def fit(terms: Sequence[Sequence[float]], seconds: Sequence[float]) -> list[float]:
    """The factors, none below 0, with the least squared relative error."""
    rows = [[term / time for term in row] for row, time in zip(terms, seconds, strict=True)]
    factors = [0.0] * len(rows[0])
    for _ in range(2000):  # one at a time, which converges since the error is convex
        for index in range(len(factors)):
            slope = sum(row[index] * (1 - sum(map(operator.mul, row, factors))) for row in rows)
            step = slope / sum(row[index] ** 2 for row in rows)
            factors[index] = max(0, factors[index] + step)
    return factors
