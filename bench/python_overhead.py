"""What the Python binding adds to an allreduce of 8 bytes; bench/overhead runs this.

Short rounds in C and in Python take turns, and the fastest of each counts.
"""

import ctypes
import math
import sys
import time

import numpy as np

import libddp

ROUNDS, CALLS, TARGET_NANOSECONDS = 1000, 200, 2000


def main(loop_library: str) -> None:
    comm = libddp.world()
    call_from_c = ctypes.CDLL(loop_library).call_from_c
    values = np.array([1.0, 0.0])
    given, result, address = values[:1], values[1:], ctypes.c_void_p(values.ctypes.data)

    def from_c() -> None:
        if call_from_c(CALLS, address) != 0:
            sys.exit("ddp_allreduce failed")

    def from_python() -> None:
        for _ in range(CALLS):
            comm.allreduce(given, out=result)

    least = {from_c: math.inf, from_python: math.inf}
    for _ in range(ROUNDS):
        for way in least:
            result[0] = 0
            start = time.perf_counter_ns()
            way()
            least[way] = min(least[way], (time.perf_counter_ns() - start) / CALLS)
            if result[0] != comm.size:
                sys.exit(f"{way.__name__} got the sum {result[0]}")
    call_from_c(0, address)

    in_c, in_python = least.values()
    times = " | ".join(f"{t:.0f} ns" for t in (in_c, in_python, in_python - in_c))
    verdict = "met" if in_python - in_c <= TARGET_NANOSECONDS else "**missed**"
    if comm.rank == 0:
        print(f"| Python, NumPy | {comm.size} | {times} | {TARGET_NANOSECONDS} ns | {verdict} |")


if __name__ == "__main__":
    main(sys.argv[1])
