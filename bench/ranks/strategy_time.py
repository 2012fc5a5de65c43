"""Seconds for reduction and update, alone and in a whole step. Arguments: STEPS WAY..."""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from bench.ranks import common
from bench.ranks.optimizer_ways import SETTINGS, Training, set_up

WARM_UP_STEPS = 3


class Given(torch.autograd.Function):
    """Hands autograd a gradient that exists already, so that the backward pass computes nothing."""

    @staticmethod
    def forward(context: Any, total: Tensor, parameter: Tensor, gradient: Tensor) -> Tensor:
        context.gradient = gradient
        return total.clone()

    @staticmethod
    def backward(context: Any, *of_total: Tensor) -> tuple[Tensor, Tensor, None]:
        return of_total[0], context.gradient.detach(), None


class Network(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = common.make_model()

    def forward(self, given: Tensor | list[Tensor]) -> Tensor:
        """Takes a batch, or the gradients themselves."""
        total = torch.zeros(())
        if isinstance(given, Tensor):
            total = self.layers(given).square().mean()
        else:
            for parameter, gradient in zip(self.parameters(), given, strict=True):
                total = Given.apply(total, parameter, gradient)
        return total


def bare_passes(gradients: list[Tensor]) -> Callable[[], None]:
    """One rank's memory traffic in a sharded step, in torch's operations, with no other rank."""
    sizes = [gradient.numel() for gradient in gradients]
    bucket = torch.zeros(sum(sizes))
    places, values = bucket.split(sizes), [gradient.flatten() for gradient in gradients]  # type: ignore[no-untyped-call]
    own_sum, peers_part = bucket.chunk(2)
    own, peers = torch.ones(sum(sizes)).chunk(2)
    own.grad = own_sum
    optimizer = torch.optim.AdamW([own], **SETTINGS)

    def run() -> None:
        torch._foreach_copy_(places, values)
        own_sum.add_(peers_part)
        optimizer.step()
        peers.copy_(own)

    return run


def train_step(training: Training, given: object) -> None:
    training.optimizer.zero_grad()
    training.model(given).backward()
    training.optimizer.step()


def time_steps(
    trainings: dict[str, Training], given: object, steps: int, **probes: Callable[[], None]
) -> dict[str, float]:
    runs = {way: partial(train_step, each, given) for way, each in trainings.items()} | probes
    ways = list(runs)
    seconds: dict[str, list[float]] = {way: [] for way in ways}
    for step in range(WARM_UP_STEPS + steps):
        first = step % len(ways)
        for way in ways[first:] + ways[:first]:
            dist.barrier()
            start = time.perf_counter()
            runs[way]()
            seconds[way].append(time.perf_counter() - start)
    return {way: common.median_of_slowest_rank(seconds[way][WARM_UP_STEPS:]) for way in ways}


def main(steps: str, *ways: str) -> None:
    dist.init_process_group("gloo")
    batch, start = common.make_batch(dist.get_rank()), Network()
    gradients = list(torch.autograd.grad(start(batch), list(start.parameters())))
    trainings = {way: set_up(Network(), way) for way in ways}

    updates = time_steps(trainings, gradients, int(steps), probe=bare_passes(gradients))
    for way, seconds in updates.items():
        common.report(f"update/{way}", seconds)
    results = zip(
        start.parameters(), *(t.model.parameters() for t in trainings.values()), strict=True
    )
    for before, expected, *others in results:
        assert not torch.equal(before, expected)
        for other in others:
            torch.testing.assert_close(other, expected, rtol=0, atol=1e-6)
    for way, seconds in time_steps(trainings, batch, int(steps)).items():
        common.report(f"step/{way}", seconds)

    whole = 2 * sum(parameter.nbytes for parameter in start.parameters())
    for way, training in trainings.items():
        common.report(
            f"state/{way}", common.greatest_over_ranks([training.state_bytes() / whole])[0]
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
