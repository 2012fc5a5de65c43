"""PyTorch's reduction and AdamW update under each strategy: time, state and memory."""

from bench.report import MIB, Section, Target, number, table
from bench.workshop import Workshop

TITLES = {
    "gloo": "DistributedDataParallel, Gloo, fused AdamW",
    "gloo-zero": "the same, with ZeroRedundancyOptimizer",
    "allreduce": "allreduce, torch's fused AdamW",
    "sharded": "sharded",
    "sharded_gradients": "sharded_gradients",
    "parameter_server": "parameter_server",
    "byteps": "byteps, torch's fused AdamW",
}
PROBE = "probe: the memory passes of sharded, by torch"
MEMORY_WAYS = ("gloo", "allreduce", "sharded", "sharded_gradients")


def measure_time(shop: Workshop, steps: int) -> Section:
    found = shop.run_two_python_ranks("strategy_time", str(steps), *TITLES)
    speedup = {way: found["update/gloo"] / found[f"update/{way}"] for way in TITLES}
    rows = [
        [
            title,
            number(found[f"update/{way}"] * 1e3),
            number(speedup[way]) + "x",
            number(found[f"step/{way}"] * 1e3),
            number(found[f"state/{way}"] * 100) + "%",
        ]
        for way, title in TITLES.items()
    ]
    probe = found["update/probe"]
    rows.append([PROBE, number(probe * 1e3), number(found["update/gloo"] / probe) + "x", "-", "-"])
    header = ["way", "reduce and update, ms", "against Gloo", "whole step, ms", "state on a rank"]
    return Section(
        "## Strategies in PyTorch\n\n"
        "25.2M parameters (24 layers of 1024 x 1024), AdamW, 2 ranks of one thread. To time the\n"
        "reduction and the update alone, the backward pass hands over gradients that exist\n"
        f"already; a whole step has batch 16. The slower rank's median over {steps} steps, with\n"
        "the ways taking turns. The servers run on the ranks.\n\n" + table(header, rows),
        found,
        [
            Target("sharded: reduce and update, Gloo / libddp", speedup["sharded"], "at least", 3),
            Target("sharded: state on a rank", 100 * found["state/sharded"], "at most", 52.5, "%"),
        ],
    )


def measure_memory(shop: Workshop) -> Section:
    found = {way: shop.run_two_python_ranks("strategy_memory", way)["peak"] for way in MEMORY_WAYS}
    return Section(
        "## Memory of the strategies in PyTorch\n\n"
        "A rank's peak proportional set size in the first steps with AdamW on 2 ranks.\n"
        "The parameters count, and take 96.1 MiB.\n\n"
        + table(["way", "MiB"], [[TITLES[way], number(found[way] / MIB)] for way in found]),
        found,
    )
