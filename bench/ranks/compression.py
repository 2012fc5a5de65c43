"""Seconds per step of a bucket set, and its memory besides the gradients. Argument: ROUNDS"""

import resource
import statistics
import sys
import time
from pathlib import Path

import numpy as np

import libddp

TENSORS, COUNT = 24, 1 << 20
WAYS = {
    "plain": (None, False),
    "bfloat16": ("bfloat16", False),
    "float16": ("float16", False),
    "feedback": ("bfloat16", True),
}


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def step(comm: libddp.Communicator, buckets: libddp.Buckets) -> float:
    pattern = np.linspace(1, 2, COUNT, dtype=np.float32)
    gradients = [
        np.frombuffer(memoryview(buckets.gradient(index)), np.float32) for index in range(TENSORS)
    ]
    for gradient in gradients:
        gradient[:] = pattern * (comm.rank + 1)
    comm.barrier()
    start = time.perf_counter()
    buckets.begin()
    for index in reversed(range(TENSORS)):
        buckets.ready(index)
    buckets.finish()
    seconds = np.array([time.perf_counter() - start])
    comm.allreduce(seconds, "max")
    assert all(np.allclose(gradient, 1.5 * pattern, rtol=2**-6) for gradient in gradients)
    return float(seconds[0])


def main(rounds: str) -> None:
    comm = libddp.world()
    comm.allreduce(np.ones(4 * COUNT))  # so that no way pays for the connections and the scratch
    for name, (compression, error_feedback) in WAYS.items():
        before = resident_bytes()
        with libddp.Buckets(
            comm, compression=compression, error_feedback=error_feedback
        ) as buckets:
            for index in range(TENSORS):
                buckets.declare(f"tensor {index}", COUNT, "float32")
            buckets.commit()
            for _ in range(2 * error_feedback):  # each touches one half of the residuals first
                step(comm, buckets)
            seconds = statistics.median(step(comm, buckets) for _ in range(int(rounds)))
            extra = (resident_bytes() - before) / (4 * TENSORS * COUNT) - 1
        if comm.rank == 0:
            print(f"{name} {seconds}\n{name}-memory {extra}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
