"""Seconds per training step, with the ways taking turns. Arguments: STEPS SECONDS WAY..."""

import operator
import statistics
import sys
import time
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from bench.ranks import common
from bench.ranks.synchronisers import synchronise

WARM_UP_STEPS, LEAST_STEPS = 3, 4
SECONDS_TO_START_AND_END = 6


def add_bare_passes(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """A rank's memory traffic in a synchronised step, in torch's operations, with no other rank."""
    parameters = list(model.parameters())
    bucket = torch.zeros(sum(parameter.numel() for parameter in parameters))

    def take(place: Tensor, parameter: Tensor) -> None:
        assert parameter.grad is not None
        parameter.grad = place.copy_(parameter.grad)

    def reduce(*_: object) -> None:
        bucket.mul_(0.5)  # an allreduce, too, reads and writes the buffer's size once

    places = torch.split(bucket, [parameter.numel() for parameter in parameters])
    for parameter, place in zip(parameters, places, strict=True):
        hook = partial(take, place.view_as(parameter))
        parameter.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]
    optimizer.register_step_pre_hook(reduce)


def check_gradients(models: dict[str, torch.nn.Module]) -> None:
    """After one step from equal weights, each way must hold the mean of the local gradients."""
    for index, local in enumerate(models["none"].parameters()):
        assert local.grad is not None
        mean = local.grad / dist.get_world_size()
        dist.all_reduce(mean)
        for way in models.keys() - {"none", "probe"}:
            torch.testing.assert_close(list(models[way].parameters())[index].grad, mean)


def main(steps: str, budget: str, *ways: str) -> None:
    deadline = time.monotonic() + float(budget) - SECONDS_TO_START_AND_END
    common.keep_freed_memory()
    dist.init_process_group("gloo")
    batch = common.make_batch(dist.get_rank())
    models = {way: synchronise(common.make_model(), way) for way in ways}
    optimizers = {way: common.make_optimizer(model) for way, model in models.items()}
    if "probe" in ways:
        add_bare_passes(models["probe"], optimizers["probe"])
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
    slowest = {way: common.greatest_over_ranks(seconds[way][WARM_UP_STEPS:]) for way in ways}
    for way, found in slowest.items():
        common.report(way, statistics.median(found))
        # Within a round, so that a drift in the machine's speed cancels.
        common.report(f"{way}/added", statistics.median(map(operator.sub, found, slowest["none"])))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
