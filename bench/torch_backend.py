"""torch.distributed on "ddp" against Gloo: each operation, and whole training steps."""

import sys

from bench.report import KIB, MIB, Section, Target, number, size_name, table
from bench.workshop import BenchError, Workshop, figures, run

SIZES = (8, 4 * KIB, 64 * KIB, MIB, 25 * MIB)
MODELS = {"resnet18": "ResNet-18", "gpt2": "GPT-2"}
WAYS = {
    "none": "no synchronisation",
    "stock-silent": "DDP, communicating nothing",
    "stock-gloo": "DDP, Gloo",
    "stock-ddp": 'DDP, "ddp"',
    "stock-ddp-arena": 'DDP, "ddp", arena_hook',
    "sync_gradients": "sync_gradients",
    "fsdp2-gloo": "FSDP2, Gloo",
    "fsdp2-ddp": 'FSDP2, "ddp"',
    "fsdp2-ddp-arena": 'FSDP2, "ddp", from the arena',
}


def run_ranks(shop: Workshop, pin: bool, module: str, *arguments: str) -> dict[str, float]:
    launcher = [str(shop.ddp), "run", "-n", "2", *(["--pin"] if pin else [])]
    variables = {
        "LIBDDP_LIBRARY": str(shop.build / "lib" / "libddp.so.1"),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    program = [sys.executable, "-m", f"bench.ranks.{module}", *arguments]
    return figures(run([*launcher, *program], variables))


def measure_operations(shop: Workshop) -> Section:
    # Gloo has threads of its own, and is sometimes faster with them unpinned.
    runs = [run_ranks(shop, pin, "torch_collectives", *map(str, SIZES)) for pin in (True, False)]
    best = {case: min(found[case] for found in runs) for case in runs[0]}
    names = list(dict.fromkeys(case.split("/")[0] for case in best))
    speed_up = {
        (name, size): best[f"{name}/{size}/gloo"] / best[f"{name}/{size}/ddp"]
        for name in names
        for size in SIZES
        if f"{name}/{size}/ddp" in best
    }

    def cell(name: str, size: int) -> str:
        if (name, size) not in speed_up:
            return "-"
        return f"{number(best[f'{name}/{size}/ddp'] * 1e6)} ({speed_up[name, size]:.1f}x)"

    rows = [[name.replace(":", ", "), *(cell(name, size) for size in SIZES)] for name in names]
    small = min(speed_up["all_reduce", size] for size in SIZES if size <= 64 * KIB)
    name, size = min(speed_up, key=speed_up.__getitem__)
    worst = f"torch: Gloo / libddp, the worst of all ({name}, {size_name(size)})"
    return Section(
        "## torch.distributed\n\n"
        'Microseconds on "ddp" by the size of a block, and how many times faster than Gloo.\n'
        "2 ranks, float32, the slower rank's median; for each backend the better of pinned and "
        "unpinned.\n\n" + table(["operation", *map(size_name, SIZES)], rows),
        best,
        [
            Target("torch: Gloo / libddp, all_reduce up to 64 KiB", small, "at least", 10),
            Target(
                "torch: Gloo / libddp, all_reduce of 25 MiB",
                speed_up["all_reduce", 25 * MIB],
                "at least",
                4,
            ),
            Target(worst, speed_up[name, size], "at least", 1),
        ],
    )


def measure_steps(shop: Workshop, steps: int) -> Section:
    found = {name: run_ranks(shop, True, "torch_steps", name, str(steps), *WAYS) for name in MODELS}
    added = {name: {way: of[f"{way}/added"] for way in WAYS} for name, of in found.items()}
    header, rows, targets = ["way"], [[title] for title in WAYS.values()], []
    for name, title in MODELS.items():
        header += [f"{title}, steps/s", "added, ms"]
        for row, way in zip(rows, WAYS, strict=True):
            row += [number(1 / found[name][way]), number(added[name][way] * 1e3)]
        if added[name]["stock-gloo"] <= 0:
            raise BenchError("Gloo added no time to the step: the machine is too noisy to measure.")
        share = added[name]["stock-ddp"] / added[name]["stock-gloo"]
        case = f"torch: time added to stock DDP by libddp / by Gloo, {title}"
        targets.append(Target(case, share, "at most", 0.5))
    return Section(
        "## Training through torch.distributed\n\n"
        "2 pinned ranks of one thread, SGD. ResNet-18: 11.7M parameters, 4 images of 64 x 64.\n"
        "GPT-2: 10.3M parameters (4 layers of width 384), 2 texts of 64 tokens.\n"
        f"The slower rank's median over {steps} steps, with the ways taking turns.\n"
        "The time added is the median of the differences within each round.\n\n"
        + table(header, rows),
        found,
        targets,
    )
