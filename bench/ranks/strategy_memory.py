"""Peak memory of training with AdamW, the parameters included. Argument: WAY."""

import ctypes
import sys

import torch
import torch.distributed as dist

from bench.ranks import common
from bench.ranks.optimizer_ways import set_up
from bench.ranks.step_memory import proportional_bytes

STEPS = 4


def main(way: str) -> None:
    dist.init_process_group("gloo")
    batch = common.make_batch(dist.get_rank())
    # What torch and the libraries set up in a first step is not the model's cost.
    small = set_up(torch.nn.Linear(common.WIDTH, 4), way)
    common.train_step(small.model, small.optimizer, batch)
    baseline = proportional_bytes()

    samples: list[int] = []

    def sample(_: object) -> None:
        samples.append(proportional_bytes())

    model, optimizer, _ = set_up(common.make_model(), way)
    ctypes.CDLL(None).malloc_trim(0)
    for parameter in model.parameters():
        parameter.register_hook(sample)  # type: ignore[no-untyped-call]
    for _ in range(STEPS):
        common.train_step(model, optimizer, batch)
        sample(None)

    common.report("peak", common.greatest_over_ranks([max(samples) - baseline])[0])
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
