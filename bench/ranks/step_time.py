"""Seconds per training step, with the ways taking turns. Arguments: STEPS SECONDS WAY..."""

import ctypes
import sys
import time

import torch
import torch.distributed as dist

from bench.ranks import common
from bench.ranks.synchronisers import synchronise

WARM_UP_STEPS, LEAST_STEPS = 3, 4
SECONDS_TO_START_AND_END = 6
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Or the step without synchronisation may fault in its gradients anew, and seem the slower."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)
    libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)


def check_gradients(models: dict[str, torch.nn.Module]) -> None:
    """After one step from equal weights, each way must hold the mean of the local gradients."""
    for index, local in enumerate(models["none"].parameters()):
        assert local.grad is not None
        mean = local.grad / dist.get_world_size()
        dist.all_reduce(mean)
        for way in models.keys() - {"none"}:
            torch.testing.assert_close(list(models[way].parameters())[index].grad, mean)


def main(steps: str, budget: str, *ways: str) -> None:
    deadline = time.monotonic() + float(budget) - SECONDS_TO_START_AND_END
    keep_freed_memory()
    dist.init_process_group("gloo")
    batch = common.make_batch(dist.get_rank())
    models = {way: synchronise(common.make_model(), way) for way in ways}
    optimizers = {way: common.make_optimizer(model) for way, model in models.items()}
    seconds: dict[str, list[float]] = {way: [] for way in ways}
    for step in range(WARM_UP_STEPS + int(steps)):
        first = step % len(ways)
        for way in ways[first:] + ways[:first]:
            dist.barrier()
            start = time.perf_counter()
            common.train_step(models[way], optimizers[way], batch)
            seconds[way].append(time.perf_counter() - start)
        if step == 0:
            check_gradients(models)
        [overtime] = common.greatest_over_ranks([time.monotonic() - deadline])
        if overtime > 0 and step + 1 >= WARM_UP_STEPS + LEAST_STEPS:
            break
    common.report("steps", len(seconds[ways[0]]) - WARM_UP_STEPS)
    for way in ways:
        common.report(way, common.median_of_slowest_rank(seconds[way][WARM_UP_STEPS:]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
