"""The time of a step's exchange and of joining, from the messages and bytes that libddp sends.

It follows src/engine/p2p/plan.c, src/train/server/partition.c and src/control. The costs of a
message and of a byte are measured, for the ranks' link and for the servers' sockets.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import astuple, dataclass

from bench.report import KIB, MIB

EXCHANGES_OF_A_STEP = 4  # small ones, beside one opening for each bucket
WIRE_OVERHEAD = 1514 / 1448  # Ethernet, IP and TCP, in frames of the usual size
MEMBER_BYTES = 128  # in a join's list: 16, a host's name, and an address of 94 for one TCP link
RELAY_FAN_OUT = 8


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
    """Seconds of a core, to send and to receive. Servers and joins have sockets of their own."""

    small_message: float  # between ranks, to a rank that waits for it
    message: float  # between ranks, in a stream of them
    byte: float
    first_slice: float  # of a bucket for a server, which it wakes
    socket_byte: float  # the later slices count only by their bytes


@dataclass(frozen=True)
class RootCosts:
    """Seconds of rank 0's core in a join."""

    start: float  # what a job of any size costs
    admission: float  # of each rank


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
    largest = min(max(2 * MIB / job.hosts / job.ranks_of_a_host, 256 * KIB), 512 * KIB)
    piece = min(max(share, 32 * KIB), largest, fitting)
    pieces = math.ceil(job.gradient_bytes / buckets / piece)
    # The busiest host relays its share of the pieces, and owns one at least.
    relayed, owned = math.ceil(pieces / in_a_group), math.ceil(pieces / job.hosts)
    sent = pieces - owned + relayed * (in_a_group - 1) + owned * (groups - 1)
    volume = sent / pieces * job.gradient_bytes
    return Work(small_messages, buckets * sent, volume, in_a_group + groups - 2)


def byteps_work(job: Job, spares: int, buckets: int, small_messages: float) -> Work:
    workers = job.hosts
    useful = min(spares, workers)  # more spares take nothing off the workers' links
    copies = 2 * workers * (workers - 1) / (workers**2 + useful * workers - 2 * useful)
    servers = spares if spares >= workers else spares + workers
    return Work(small_messages, copies * buckets * servers, copies * job.gradient_bytes, servers)


def work_of(job: Job) -> Work:
    buckets = math.ceil(job.gradient_bytes / job.bucket_bytes)
    doublings = job.hosts.bit_length() - 1
    steps = doublings + (2 if job.hosts > 1 << doublings else 0)
    small_messages = (EXCHANGES_OF_A_STEP + buckets) * steps
    if job.spares is None:
        return allreduce_work(job, buckets, small_messages)
    return byteps_work(job, job.spares, buckets, small_messages)


def cpu_terms(job: Job) -> tuple[float, ...]:
    """What each of the Costs is multiplied by."""
    work = work_of(job)

    def crowding(busy_hosts: int) -> float:
        return 1 if job.shared_cpus is None else max(1, busy_hosts / job.shared_cpus)

    small_messages = work.small_messages * crowding(job.hosts)
    if job.spares is None:
        share = crowding(job.hosts) / job.ranks_of_a_host
        return small_messages, work.messages * share, work.bytes * share, 0, 0
    # A host's ranks share the work, but a server has as much, and one thread for it.
    share = crowding(job.hosts + min(job.spares, job.hosts))
    return small_messages, 0, 0, work.messages * share, work.bytes * share


def step_seconds(job: Job, costs: Costs) -> float:
    waiting, *moving = (a * b for a, b in zip(cpu_terms(job), astuple(costs), strict=True))
    on_the_wire = work_of(job).bytes * 8 * WIRE_OVERHEAD / job.link_bits
    return float(waiting + max(on_the_wire, sum(moving)))


def lists_in_a_row(machines: int, ranks_of_a_machine: int) -> int:
    """How many lists of all ranks are sent, one after another, before the last rank has its own.

    A machine's first rank passes the list to the others there, and on down a tree of machines.
    """
    lists, reached, level = ranks_of_a_machine - 1, 1, 1
    while reached < machines:
        lists += ranks_of_a_machine - 1 + min(RELAY_FAN_OUT, machines - reached)
        level *= RELAY_FAN_OUT
        reached += level
    return lists


def handout_seconds(machines: int, ranks_of_a_machine: int, costs: Costs) -> float:
    """On one machine this grows with the square of the ranks."""
    list_bytes = machines * ranks_of_a_machine * MEMBER_BYTES
    return lists_in_a_row(machines, ranks_of_a_machine) * list_bytes * costs.socket_byte


def join_seconds(machines: int, ranks_of_a_machine: int, root: RootCosts, costs: Costs) -> float:
    """Rank 0 admits each rank, and then hands out the list of all."""
    admitting = root.start + machines * ranks_of_a_machine * root.admission
    return admitting + handout_seconds(machines, ranks_of_a_machine, costs)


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
