"""Learns to read handwritten digits under any strategy. Only one word of the program changes.

ddp run -n 2 python examples/strategies.py --strategy sharded
ddp run -n 2 --servers 1 python examples/strategies.py --strategy parameter_server --staleness 2
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn

import libddp
import libddp.torch

BATCH = 64  # over all ranks
STRATEGIES = ["allreduce", "sharded", "sharded_gradients", "parameter_server", "byteps"]


def staleness(text: str) -> int | None:
    return None if text == "unbounded" else int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small network under any strategy.")
    parser.add_argument("--strategy", choices=STRATEGIES, default="sharded")
    parser.add_argument("--staleness", type=staleness, default=0, help="a number, or 'unbounded'")
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()
    world = libddp.world()

    torch.manual_seed(0)  # all ranks shuffle alike, and each takes its share of every batch
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target)
    test, train = torch.randperm(len(labels)).tensor_split([360])

    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1, bias=False),
        nn.GroupNorm(4, 16),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 8 * 8, 10),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.005)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs)
    sync = libddp.torch.sync_gradients(
        model, strategy=options.strategy, optimizer=optimizer, staleness=options.staleness
    )

    for _ in range(options.epochs):
        for batch in torch.split(train[torch.randperm(len(train))], BATCH):
            share = batch[world.rank :: world.size]
            sync.set_weight(len(share))
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images[share]), labels[share])
            loss.backward()  # type: ignore[no-untyped-call]
            libddp.torch.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        scheduler.step()
    sync.settle()  # workers that were not in step get the same parameters

    if world.rank == 0:
        with torch.no_grad():
            correct = model(images[test]).argmax(1) == labels[test]
        print(f"test accuracy: {correct.float().mean():.1%} ({options.strategy})")


if __name__ == "__main__":
    main()
