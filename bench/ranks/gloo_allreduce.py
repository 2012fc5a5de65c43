"""Gloo under the method of native/harness.c. Arguments: CPU0,CPU1 pinned|free BYTES:CALLS..."""

import os
import sys
import time

import torch
import torch.distributed as dist

from bench.ranks.common import median_of_slowest_rank, report

MOST_CALLS = 200


def measure(size: int, calls: int) -> float:
    buffer = torch.empty(size // 4)
    seconds = []
    for _ in range(calls // 10 + 1 + calls):
        buffer.fill_(dist.get_rank() + 1)
        dist.barrier()
        start = time.perf_counter()
        dist.all_reduce(buffer)
        seconds.append(time.perf_counter() - start)
    if not buffer.eq(3).all():
        sys.exit("The result is wrong.")
    return median_of_slowest_rank(seconds[-calls:])


def main(cpu_pair: str, pinning: str, *cases: str) -> None:
    cpus = [int(cpu) for cpu in cpu_pair.split(",")]
    os.sched_setaffinity(0, [cpus[int(os.environ["RANK"])]] if pinning == "pinned" else cpus)
    dist.init_process_group("gloo")
    for case in cases:
        size, calls = map(int, case.split(":"))
        report(size, measure(size, min(calls, MOST_CALLS)) * 1e6)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
