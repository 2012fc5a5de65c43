"""Trains with servers, and reports. Usage: FOLDER STRATEGY STALENESS STEPS

With 0 steps it trains until it fails, or until FOLDER has a file named release.
"""

import itertools
import json
import os
import sys
from pathlib import Path

import libddp

COUNTS = (1, 70001, 333)


def doubles(memory):
    return memoryview(memory).cast("d")


def train(comm, buckets, folder, steps):
    """The mean gradient is the step's number, and SGD's rate is 1."""
    total = 0
    for step in range(1, steps + 1) if steps else itertools.count(1):
        buckets.begin()
        for index in range(len(COUNTS)):
            values = doubles(buckets.gradient(index))
            values[0] = values[-1] = step + comm.rank - (comm.size - 1) / 2
            buckets.ready(index)
        buckets.finish()
        if strategy == "byteps":
            total -= doubles(buckets.gradient(1))[-1]
        else:
            buckets.update(libddp.Optimizer("sgd", 1.0))
        (folder / f"training-{comm.rank}").touch()
        if (folder / "release").exists():
            comm.request_stop()
        if buckets.result().should_stop:
            break
    buckets.settle()
    return total if strategy == "byteps" else doubles(buckets.parameter(1))[-1]


folder, strategy, staleness, steps = Path(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:])
comm = libddp.world()
report = {"rank": comm.rank, "size": comm.size, "servers": os.environ.get("LIBDDP_SERVERS")}
try:
    buckets = libddp.Buckets(comm, strategy=strategy, staleness=staleness)
    for count in COUNTS:
        buckets.declare("tensor", count, "float64")
    buckets.commit()
    report |= {"value": train(comm, buckets, folder, steps), "lost": buckets.lost_workers}
except libddp.Error as error:
    report |= {"error": type(error).__name__, "message": str(error)}
(folder / f"{comm.rank}.json").write_text(json.dumps(report))
sys.exit("error" in report)
