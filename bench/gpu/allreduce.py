"""What libddp adds to an allreduce of NCCL's, for one rank and for two."""

import os
from pathlib import Path

from bench.report import Section, Target, number, size_name, table
from bench.workshop import ROOT, Command, figures, run

MANNERS = {"stream": "in the stream", "handle": "with a handle", "row": "20 in a row"}
# NCCL's two modes. libddp chooses the first, in which a connection can be aborted.
MODES = {"non-blocking": "0", "blocking": "1"}


def measure() -> Section:
    programs = Path(os.environ.get("DDP_BENCH_BUILD", ROOT / "build" / "gpu-check")) / "bin"
    rows, targets, data = [], [], {}
    for ranks, mode in ((1, "non-blocking"), (2, "non-blocking"), (2, "blocking")):
        command: Command = [programs / "ddp", "run", "-n", str(ranks), programs / "gpu_allreduce"]
        times = figures(run(command, {"NCCL_COMM_BLOCKING": MODES[mode]}, timeout=120))
        data[f"{ranks} {mode}"] = times
        for name, ours in times.items():
            contender, manner, size = name.split("/")
            if contender != "libddp":
                continue
            direct = times[f"nccl/{manner}/{size}"]
            case = [str(ranks), mode, size_name(int(size)), MANNERS[manner]]
            rows.append([*case, number(direct), number(ours), f"{ours - direct:+.1f}"])
            title = "allreduce over NCCL's, {} ranks, {}, {}, {}".format(*case)
            targets.append(Target(title, ours - direct, "at most", max(5, 0.02 * direct), " us"))
    header = ["ranks", "NCCL's mode", "bytes", "called", "NCCL", "libddp", "added"]
    method = (
        "Median microseconds from the call until the stream is idle, on the slowest rank. The two "
        "take turns. Ranks that share a GPU run in time slices, and NCCL connects them by sockets."
    )
    return Section(f"## Allreduce\n\n{method}\n\n{table(header, rows)}", data, targets)
