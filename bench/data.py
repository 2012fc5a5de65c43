"""The sampler, the loader and checkpoints, beside torch's own."""

from bench.report import Section, number, table
from bench.workshop import Workshop

# The title, torch's way, and the unit.
CASES = {
    "first": ("first batch of a shuffled epoch of 10M samples", "DistributedSampler", "ms"),
    "indices": ("all of a rank's indices in that epoch", "DistributedSampler", "ms"),
    "loader": ("a batch of 64 small samples in memory", "DataLoader", "µs"),
    "tensors": ("the same from a TensorDataset", "DataLoader", "µs"),
    "save": ("save 25.2M parameters with Adam's state", "torch.save, fsync, rename", "ms"),
    "load": ("load them on both ranks", "torch.load", "ms"),
}
UNITS = {"ms": 1e3, "µs": 1e6}


def measure(shop: Workshop, rounds: int) -> Section:
    rounds = 2 * rounds + 1
    seconds = shop.run_two_python_ranks("data", str(rounds))
    rows = []
    for case, (title, peer, unit) in CASES.items():
        ours, theirs = (seconds[f"{case}-{way}"] for way in ("libddp", "torch"))
        times = [f"{number(time * UNITS[unit])} {unit}" for time in (ours, theirs)]
        rows.append([title, *times, peer, f"{ours / theirs:.2g}"])
    return Section(
        "## Data and checkpoints\n\n"
        f"2 ranks of one thread. The slower rank's median over {rounds} rounds, with the ways "
        "taking turns.\n\n" + table(["case", "libddp", "torch", "torch's way", "ratio"], rows),
        seconds,
    )
