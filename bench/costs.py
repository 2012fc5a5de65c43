"""What libddp uses besides time: memory traffic, a waiting core, allocations."""

import json

from bench.report import MIB, Section, Target, size_name, table
from bench.workshop import Workshop, run

TRAFFIC_BYTES = 4 * MIB
TRAFFIC_RANKS = (4, 8, 64)
TRAFFIC_BOUNDS = {"shared": 2.1, "buckets": 2.1, "private": 6}
WAYS_TO_WAIT = {
    "blocking": "blocking call",
    "handle": "async, waiting on the handle",
    "callback": "async, with a callback",
}


def counted_traffic(shop: Workshop, memory: str, ranks: int) -> float:
    options = f"-n {ranks} --memory {memory} --sizes {TRAFFIC_BYTES} --calls 1 --format json"
    [row] = json.loads(run([shop.ddp, "bench", *options.split()]))["results"]
    return float(row["bytes_read"] + row["bytes_written"]) / TRAFFIC_BYTES


def measure_traffic(shop: Workshop) -> Section:
    found = {
        memory: {ranks: counted_traffic(shop, memory, ranks) for ranks in TRAFFIC_RANKS}
        for memory in TRAFFIC_BOUNDS
    }
    rows = [[memory, *(f"{value:.2f}" for value in row.values())] for memory, row in found.items()]
    return Section(
        "## Memory traffic\n\n"
        "Bytes that the busiest rank reads and writes in an allreduce of "
        f"{size_name(TRAFFIC_BYTES)},\nas libddp counts them, over the buffer's size.\n\n"
        + table(["memory", *(f"{ranks} ranks" for ranks in TRAFFIC_RANKS)], rows),
        found,
        [
            Target(f"traffic, {memory}, {ranks} ranks", value, "at most", TRAFFIC_BOUNDS[memory])
            for memory, row in found.items()
            for ranks, value in row.items()
        ],
    )


def measure_waiting(shop: Workshop) -> Section:
    shares = shop.run_two_ranks(shop.compile_with_libddp("waiting", "waiting.c"))
    targets = [
        Target(f"CPU while waiting 1 s: {title}", shares[way] * 100, "under", 2, "%")
        for way, title in WAYS_TO_WAIT.items()
    ]
    return Section("", shares, targets)


def measure_allocations(shop: Workshop) -> Section:
    counts = shop.run_two_ranks(shop.compile_with_libddp("allocations", "allocations.c"))
    targets = [
        Target(f"allocations per bucket step: {WAYS_TO_WAIT[way]}", count, "at most", 0, "")
        for way, count in counts.items()
    ]
    return Section("", counts, targets)
