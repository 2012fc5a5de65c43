"""Spreads a PyTorch model's layers over the ranks, and streams micro-batches through them.

ddp run -n 2 python examples/pipeline_torch.py
ddp run -n 4 python examples/pipeline_torch.py --stages 2
"""

import argparse

import torch
from torch import nn

import libddp.torch


def main() -> None:
    parser = argparse.ArgumentParser(description="Learn whether a point lies inside a circle.")
    parser.add_argument("--stages", type=int, help="further ranks form replicas (default: all)")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()

    torch.manual_seed(0)  # the same data everywhere, of which each replica takes its share
    points = torch.randn(options.steps + 10, 50, 2)
    labels = (points.norm(dim=-1) < 1.2).long()
    hidden = [layer for _ in range(3) for layer in (nn.Linear(32, 32), nn.ReLU())]
    model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), *hidden, nn.Linear(32, 2))

    pipeline = libddp.torch.Pipeline(
        model, nn.CrossEntropyLoss(), micro_batches=4, stages=options.stages, sample=points[0]
    )
    optimizer = torch.optim.Adam(pipeline.parameters(), lr=0.01)
    share = slice(pipeline.replica, None, pipeline.replicas)
    for step in range(options.steps):
        loss = pipeline.step(points[step, share], labels[step, share])
        pipeline.clip_grad_norm_(1.0)
        optimizer.step()
        if pipeline.comm.rank == 0 and step % 10 == 0:
            print(f"step {step}: loss {loss:.4f}")

    logits = pipeline.predict(points[-10:].flatten(0, 1), everywhere=True)
    if pipeline.comm.rank == 0:
        print(f"test accuracy: {(logits.argmax(1) == labels[-10:].flatten()).float().mean():.1%}")


if __name__ == "__main__":
    main()
