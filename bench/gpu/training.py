"""A training step on a GPU, against DistributedDataParallel with NCCL.

python -m bench.gpu.training [MEBIBYTES...] also tries those sizes of bucket.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from bench.report import Section, Target, number, table, targets_markdown

# Ranks that share a card are slow, so they take fewer steps. With 1 text the host is the limit.
PLANS = {
    1: ["--rounds", "9", "--steps", "4", "--texts", "32", "1"],
    2: ["--rounds", "4", "--steps", "2", "--texts", "32"],
}
PEERS = {
    "sync_gradients": ["DDP, NCCL", "DDP, NCCL, 8 MiB buckets"],
    'DDP, "ddp"': ["DDP, NCCL"],
    "float16: sync_gradients": ["float16: DDP, NCCL"],
}
LAUNCHER = [sys.executable, "-c", "from _libddp_command import main; main()", "run", "-n"]


def run_ranks(ranks: int, bucket_sizes: list[str]) -> dict[str, dict[str, float]]:
    program = [sys.executable, "-m", "bench.gpu.training_rank", *PLANS[ranks]]
    output = subprocess.check_output(
        [*LAUNCHER, str(ranks), *program, "--bucket-sizes", *bucket_sizes],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        text=True,
        timeout=120,
    )
    figures = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
    name = "1 rank" if ranks == 1 else f"{ranks} ranks"
    return {f"{name}, batch {texts} x 512": times for texts, times in figures.items()}


def measure(bucket_sizes: list[str] | None = None) -> Section:
    cases = {case: t for ranks in PLANS for case, t in run_ranks(ranks, bucket_sizes or []).items()}
    ways = list(next(iter(cases.values())))
    rows = [[way, *(number(times[way]) for times in cases.values())] for way in ways]
    targets = [
        Target(f"{way}, {case}", times[way] / min(times[peer] for peer in peers), "at most", 1)
        for case, times in cases.items()
        for way, peers in PEERS.items()
    ]
    text = (
        "## A training step\n\nMilliseconds for a transformer of 25.2M parameters, the slower "
        "rank's median. The targets are times over those of DDP with NCCL.\n\n"
    )
    return Section(text + table(["way", *cases], rows), cases, targets)


if __name__ == "__main__":
    section = measure(sys.argv[1:])
    print(section.markdown, targets_markdown(section.targets), sep="\n\n")
