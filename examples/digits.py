"""Learns to read scikit-learn's handwritten digits, on any number of ranks.

python examples/digits.py
ddp run -n 2 python examples/digits.py
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from tqdm import trange

import libddp
import libddp.torch

BATCH = 64  # over all ranks, so that their number does not change what is learned


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small network on handwritten digits.")
    parser.add_argument("--epochs", type=int, default=10)
    epochs = parser.parse_args().epochs
    world = libddp.world()

    torch.manual_seed(0)  # all ranks shuffle alike, and each takes its share of every batch
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target)
    test, train = torch.randperm(len(labels)).tensor_split([360])

    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1, bias=False),
        libddp.torch.SyncBatchNorm(16),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 8 * 8, 10),
    )
    sync = libddp.torch.sync_gradients(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)

    for _ in trange(epochs, unit="epoch", disable=world.rank != 0):
        for batch in torch.split(train[torch.randperm(len(train))], BATCH):
            share = batch[world.rank :: world.size]
            sync.set_weight(len(share))  # shares may differ in size
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images[share]), labels[share])
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()

    if world.rank == 0:
        model.eval()
        with torch.no_grad():
            correct = model(images[test]).argmax(1) == labels[test]
        print(f"test accuracy: {correct.float().mean():.1%} (ranks: {world.size})")


if __name__ == "__main__":
    main()
