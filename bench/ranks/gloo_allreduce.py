"""Gloo, with the method, arguments and output of native/harness.c, after the path of distance.so.

The variant is "pinned", or "free" to let a rank's threads use both CPUs.
"""

import ctypes
import mmap
import os
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from bench.ranks.common import median_of_slowest_rank

BURSTS, MOST_CALLS = 5, 100


def distance_meter(library: str, memory_file: str, own_cpu: int, rank: int) -> Callable[[], float]:
    measure_distance = ctypes.CDLL(library).measure_distance
    measure_distance.restype = ctypes.c_double
    with open(memory_file, "r+b") as file:
        ball = ctypes.c_ulong.from_buffer(mmap.mmap(file.fileno(), mmap.PAGESIZE))

    def distance() -> float:
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, [own_cpu])
        nanoseconds = float(measure_distance(ctypes.byref(ball), rank))
        os.sched_setaffinity(0, allowed)
        return nanoseconds

    return distance


def time_call(buffer: torch.Tensor) -> float:
    buffer.fill_(dist.get_rank() + 1)
    dist.barrier()
    start = time.perf_counter()
    dist.all_reduce(buffer)
    return time.perf_counter() - start


def measure(size: int, calls: int, distance: Callable[[], float]) -> None:
    buffer = torch.empty(size // 4)
    for _ in range(calls // 10 + 1):
        time_call(buffer)
    for _ in range(BURSTS):
        before = distance()
        seconds = [time_call(buffer) for _ in range(-(-calls // BURSTS))]
        after = distance()
        median = median_of_slowest_rank(seconds)
        if dist.get_rank() == 0:
            print(size, median * 1e6, before, after, flush=True)
    if not buffer.eq(3).all():
        sys.exit("The result is wrong.")


def main(library: str, variant: str, memory_file: str, cpu_pair: str, *cases: str) -> None:
    rank, cpus = int(os.environ["RANK"]), [int(cpu) for cpu in cpu_pair.split(",")]
    os.sched_setaffinity(0, [cpus[rank]] if variant == "pinned" else cpus)
    distance = distance_meter(library, memory_file, cpus[rank], rank)
    dist.init_process_group("gloo")
    for case in cases:
        size, calls = map(int, case.split(":"))
        measure(size, min(calls, MOST_CALLS), distance)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
