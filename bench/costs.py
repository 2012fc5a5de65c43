"""What libddp uses besides time: memory traffic, scratch memory, a waiting core, allocations."""

import json
import sys

from bench.report import MIB, Section, Target, number, size_name, table
from bench.workshop import Workshop, figures, run

TRAFFIC_BYTES = 4 * MIB
TRAFFIC_RANKS = (4, 8, 64)
TRAFFIC_BOUNDS = {"shared": 2.1, "buckets": 2.1, "private": 6}
SCRATCH_RANKS = 4
SCRATCH_LAYOUTS = {"one host": 4, "2 hosts": 2, "4 hosts": 1}  # ranks on each
# The blocks that `ddp bench` allocates on each rank.
SCRATCH_BLOCKS = {
    **dict.fromkeys(("allreduce", "reduce", "broadcast"), 1),
    **dict.fromkeys(("allgather", "reduce_scatter", "gather", "scatter"), SCRATCH_RANKS),
    "alltoall": 2 * SCRATCH_RANKS,
    "pingpong": 2,
}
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


def scratch_mib(shop: Workshop, collective: str, host_ranks: int, total: int) -> float:
    blocks = SCRATCH_BLOCKS[collective]
    block = total // blocks // 4 * 4
    options = f"-n {SCRATCH_RANKS} --collective {collective} --memory private --sizes {block}"
    watcher = [sys.executable, "-m", "bench.ranks.peak_memory"]
    variables = {"LIBDDP_HOST_RANKS": str(host_ranks), "LIBDDP_INTERFACE": "lo"}
    output = run([*watcher, shop.ddp, "bench", *options.split(), "--calls", "1"], variables)
    return (figures(output)["peak_bytes"] - block * blocks) / MIB


def measure_scratch(shop: Workshop, total: int) -> Section:
    found = {
        layout: {name: scratch_mib(shop, name, host_ranks, total) for name in SCRATCH_BLOCKS}
        for layout, host_ranks in SCRATCH_LAYOUTS.items()
    }
    rows = [[name, *(number(column[name]) for column in found.values())] for name in SCRATCH_BLOCKS]
    return Section(
        "## Scratch memory\n\n"
        f"MiB that the largest of {SCRATCH_RANKS} ranks holds at its peak beyond its "
        f"{size_name(total)} of private buffers.\nThat is the whole process, with its code "
        "and what it maps of other ranks. Hosts talk over loopback.\n\n"
        + table(["collective", *found], rows),
        found,
        [
            Target(f"scratch memory, {layout}", max(column.values()), "under", 64, " MiB")
            for layout, column in found.items()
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
