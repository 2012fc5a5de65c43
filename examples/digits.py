"""Learns to read scikit-learn's handwritten digits, on any number of ranks, and on GPUs if any.

python examples/digits.py
ddp run -n 2 python examples/digits.py --precision fp16
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from tqdm import trange

import libddp
import libddp.torch

BATCH = 64  # over all ranks, so that their number does not change what is learned
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small network on handwritten digits.")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--precision", choices=DTYPES, default="fp32", help="of the forward pass")
    parser.add_argument(
        "--compression", choices=["bf16", "fp16"], help="of gradients between hosts or GPUs"
    )
    options = parser.parse_args()
    dtype, compression = DTYPES[options.precision], DTYPES.get(options.compression)
    world = libddp.world()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        # The ranks of a host take its GPUs in turn, and share them if there are too few.
        neighbours = sum(world.host(rank) == world.host() for rank in range(world.rank))
        device = torch.device("cuda", neighbours % torch.cuda.device_count())
        torch.cuda.set_device(device)

    torch.manual_seed(0)  # all ranks shuffle alike, and each takes its share of every batch
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32, device=device).unsqueeze(1) / 16
    labels = torch.tensor(digits.target, device=device)
    test, train = torch.randperm(len(labels)).tensor_split([360])

    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1, bias=False),
        libddp.torch.SyncBatchNorm(16),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 8 * 8, 10),
    ).to(device)
    sync = libddp.torch.sync_gradients(
        model, compression=compression, error_feedback=bool(compression)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    scaler = libddp.torch.GradScaler(enabled=torch.float16 in (dtype, compression))

    for _ in trange(options.epochs, unit="epoch", disable=world.rank != 0):
        for batch in torch.split(train[torch.randperm(len(train))].to(device), BATCH):
            share = batch[world.rank :: world.size]
            sync.set_weight(len(share))  # shares may differ in size
            optimizer.zero_grad()
            with torch.autocast(device.type, dtype, enabled=dtype is not torch.float32):
                loss = nn.functional.cross_entropy(model(images[share]), labels[share])
            scaler.scale(loss).backward()
            scaler.step(optimizer)  # all ranks skip it if any has overflowed
            scaler.update()

    if world.rank == 0:
        model.eval()
        with torch.no_grad():
            correct = model(images[test]).argmax(1) == labels[test]
        print(
            f"test accuracy: {correct.float().mean():.1%} (ranks: {world.size}, on {device.type})"
        )


if __name__ == "__main__":
    main()
