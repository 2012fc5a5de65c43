"""One rank of bench.data. Arguments: the rounds and, for a short trial, a divisor of the sizes."""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import libddp
from bench.ranks.common import make_batch, make_model, train_step
from libddp.trainer import Checkpoints, get_loader
from libddp.trainer._messages import gather_json

BATCH_SIZE = 64
ROUNDS, DIVISOR = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 1
world = libddp.world()


def compare(case: str, ours: Callable[[], Any], theirs: Callable[[], Any], per: int = 1) -> None:
    """The two must return the same."""
    seconds, results = np.zeros((2, ROUNDS)), set()
    for turn in range(ROUNDS):
        for way, run in enumerate((ours, theirs)):
            world.barrier()
            start = time.perf_counter()
            results.add(run())
            seconds[way, turn] = (time.perf_counter() - start) / per
    assert len(results) == 1, (case, results)
    world.allreduce(seconds, "max")
    if world.rank == 0:
        for name, times in zip(("libddp", "torch"), seconds, strict=True):
            print(f"{case}-{name}", statistics.median(times), flush=True)


def compare_samplers(count: int) -> None:
    ours = libddp.Sampler(count, batch_size=BATCH_SIZE, ranks=world.size, shuffle=True)
    samples: Any = range(count)
    theirs = torch.utils.data.BatchSampler(
        DistributedSampler(samples, world.size, world.rank), BATCH_SIZE, drop_last=False
    )
    compare("first", lambda: len(ours.batch(0, world.rank)), lambda: len(next(iter(theirs))))
    compare(
        "indices",
        lambda: sum(len(ours.batch(step, world.rank)) for step in range(ours.steps)),
        lambda: sum(map(len, theirs)),
    )


class OwnDataset(TensorDataset):
    """Its samples are read one by one, and might be random."""


def compare_loaders(case: str, kind: type[TensorDataset], steps: int) -> None:
    count = steps * BATCH_SIZE * world.size
    dataset = kind(torch.randn(count, 32), torch.arange(count))
    ours = get_loader(dataset, BATCH_SIZE, shuffle=True)
    theirs = DataLoader(
        dataset, BATCH_SIZE, sampler=DistributedSampler(dataset, world.size, world.rank)
    )
    compare(
        case,
        lambda: sum(len(inputs) for inputs, _ in ours),
        lambda: sum(len(inputs) for inputs, _ in theirs),
        per=steps,
    )


def compare_checkpoints(folder: Path) -> None:
    model: Any = make_model()
    model = model[: max(len(model) // DIVISOR, 1)]
    optimizer = torch.optim.Adam(model.parameters())
    train_step(model, optimizer, make_batch(0))
    state, checkpoints = {"model": model, "optimizer": optimizer}, Checkpoints(folder, keep=1)
    expected = model[0].bias.sum().item()

    def save_by_torch() -> int:
        if world.rank == 0:
            with (folder / "partial").open("wb") as file:
                torch.save({name: part.state_dict() for name, part in state.items()}, file)
                file.flush()
                os.fsync(file.fileno())
            (folder / "partial").rename(folder / "state.pt")
        world.barrier()
        return 1

    def load_by_torch() -> None:
        for name, saved in torch.load(folder / "state.pt", weights_only=True).items():
            state[name].load_state_dict(saved)

    def checked(load: Callable[[], object]) -> None:
        model[0].bias.data.zero_()
        load()
        assert model[0].bias.sum().item() == expected

    compare("save", lambda: checkpoints.save(state, 1).step, save_by_torch)
    compare(
        "load", lambda: checked(lambda: checkpoints.load(state)), lambda: checked(load_by_torch)
    )


def main() -> None:
    torch.set_num_threads(1)
    compare_samplers(10_000_000 // DIVISOR)
    for case, kind in ("loader", OwnDataset), ("tensors", TensorDataset):
        compare_loaders(case, kind, max(1000 // DIVISOR, 100))
    with tempfile.TemporaryDirectory() as own:
        compare_checkpoints(Path(gather_json(world, "folder", own)[0]))
        world.barrier()


if __name__ == "__main__":
    main()
