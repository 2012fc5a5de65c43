"""Seconds per step of a small model, and what the check for drift adds to one."""

import statistics
import time

import torch
import torch.distributed as dist

import libddp.torch
from bench.ranks import common

STEPS = 2000


def make_model() -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.Sequential(
        torch.nn.Linear(common.WIDTH, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)
    )


def main() -> None:
    dist.init_process_group("gloo")
    batch = common.make_batch(dist.get_rank())
    # Each way has two models, since where a model lies in memory changes its time too.
    checks = (False, True, True, False)
    models = [make_model() for _ in checks]
    optimizers = [common.make_optimizer(model) for model in models]
    for model, check in zip(models, checks, strict=True):
        libddp.torch.sync_gradients(model, check_drift=check)
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for step in range(2 * STEPS):
        index = step % len(checks)
        start = time.perf_counter()
        common.train_step(models[index], optimizers[index], batch)
        seconds[checks[index]].append(time.perf_counter() - start)
    without, checked = (common.greatest_over_ranks(seconds[check]) for check in (False, True))
    common.report("step", statistics.median(without))
    common.report("added", statistics.median(b - a for a, b in zip(without, checked, strict=True)))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
