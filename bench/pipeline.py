"""libddp.torch.Pipeline against torch.distributed.pipelining on Gloo, with two stages."""

import sys

from bench.network import two_hosts
from bench.report import Section, Target, number, table
from bench.torch_backend import run_ranks
from bench.workshop import Workshop, figures, run

MICRO_BATCHES = 8
SCHEDULES = {"1f1b": "1F1B", "gpipe": "GPipe"}
MODELS = {
    "small": "17K parameters, 2 KiB",
    "wide": "17K parameters, 1 MiB",
    "transformer": "transformer of 0.8M, 64 KiB",
    "large": "25M parameters, 32 KiB",
}


def measure(shop: Workshop, steps: int, loopback: bool) -> Section:
    arguments = str(steps), *MODELS
    # Gloo has threads of its own, and is sometimes faster with them unpinned.
    runs = [run_ranks(shop, pin, "pipeline", *arguments) for pin in (True, False)]
    found = {"one host": {case: min(each[case] for each in runs) for case in runs[0]}}
    with two_hosts(loopback) as network:
        program = [*network.launcher(shop, 1), sys.executable, "-m", "bench.ranks.pipeline"]
        library = {"LIBDDP_LIBRARY": str(shop.build / "lib" / "libddp.so.1")}
        found["two hosts"] = figures(run([*program, *arguments], library))
    rows, targets = [], []
    for place, seconds in found.items():
        ratios = []
        for name, title in MODELS.items():
            rows.append([place, title, number(seconds[f"{name}/alone"] * 1e3)])
            for kind in SCHEDULES:
                ours, theirs = (seconds[f"{name}/{way}/{kind}"] for way in ("libddp", "gloo"))
                ratios.append(theirs / ours)
                rows[-1] += [number(ours * 1e3), f"{number(theirs * 1e3)} ({ratios[-1]:.2f}x)"]
        case = f"pipeline, {place}: torch on Gloo / libddp, the worst"
        targets.append(Target(case, min(ratios), "at least", 1))
    ways = [f"{way}, {kind}" for kind in SCHEDULES.values() for way in ("libddp", "torch")]
    return Section(
        "## Pipeline\n\n"
        f"Milliseconds for a step with SGD: 2 stages of one thread, {MICRO_BATCHES} micro-batches, "
        "the slower rank's median,\nwith the ways taking turns. On one host each has the better of "
        f"pinned and unpinned.\nTwo hosts use TCP {network.description}.\n\n"
        + table(["place", "model, and a micro-batch's activations", "passes alone", *ways], rows),
        found,
        targets,
    )
