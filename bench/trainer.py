"""The Trainer against a hand-written loop, Accelerate and Lightning, and its memory over time."""

import importlib.util
import tempfile

from bench.report import MIB, Section, Target, number, table
from bench.workshop import Workshop

TITLES = {
    "hand": "a hand-written loop with sync_gradients and get_loader",
    "dataloader": "the same with torch's DataLoader",
    "records": "the first, with weights, a mean loss, times and a bar",
    "trainer": "Trainer",
    "logging": "Trainer, with CSV and TensorBoard",
    "accelerate": "Accelerate, Gloo",
    "lightning": "Lightning, Gloo, barebones",
}
PEERS = ("accelerate", "lightning")
# By the width of the layers: the title, and the rounds for each 40 of --steps.
MODELS = {256: ("0.27M", 24), 1024: ("4.2M", 8)}
LONG_RUN = 10_000


def measure_steps(shop: Workshop, with_gloo: bool, steps: int) -> Section:
    peers = [peer for peer in PEERS if with_gloo and importlib.util.find_spec(peer)]
    ways = [way for way in TITLES if way not in PEERS or way in peers]
    cases = [f"{width}:{max(1, rounds * steps // 40)}" for width, (_, rounds) in MODELS.items()]
    found = shop.run_two_python_ranks("trainer_steps", ",".join(ways), *cases)
    header, rows, targets = ["way"], [[TITLES[way]] for way in ways], []
    for width, (title, _) in MODELS.items():
        seconds = {name.removeprefix(f"{width}/"): value for name, value in found.items()}
        header += [f"{title}: ms", "ratio"]
        for row, way in zip(rows, ways, strict=True):
            row += [number(seconds[way] * 1e3), f"{seconds[f'{way}/ratio']:.3f}"]
        added = 100 * (seconds["trainer/ratio"] - 1)
        targets.append(Target(f"Trainer over a loop by hand, {title}", added, "at most", 2, "%"))
        for peer in PEERS:
            ratio = seconds["trainer"] / seconds[peer] if peer in peers else None
            targets.append(Target(f"Trainer / {peer.title()}, {title}", ratio, "at most", 1))
    return Section(
        "## The Trainer\n\n"
        "A step of a perceptron with so many parameters, loader included; batch 64, SGD,\n"
        "2 ranks of one thread. The ways take turns for 20 steps; medians over the rounds.\n\n"
        + table(header, rows),
        found,
        targets,
    )


def measure_memory(shop: Workshop) -> Section:
    with tempfile.TemporaryDirectory() as folder:
        found = shop.run_two_python_ranks("trainer_memory", str(LONG_RUN), folder)
    growth = found["growth"] / MIB
    return Section(
        "## The Trainer's memory\n\n"
        f"With validation, logs and checkpoints, a rank's {found['resident'] / MIB:.0f} MiB of "
        f"resident memory change by {growth:+.2f} MiB "
        f"from step {LONG_RUN // 10:,} to {LONG_RUN:,}.",
        found,
        [Target(f"Trainer: growth of memory in {LONG_RUN:,} steps", growth, "under", 1, " MiB")],
    )
