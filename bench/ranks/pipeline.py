"""Seconds per pipelined step, with the ways taking turns. Arguments: STEPS MODEL..."""

import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.nn.functional import mse_loss

import libddp.torch
from bench.pipeline import MICRO_BATCHES, SCHEDULES
from bench.ranks import common

WARM_UP_STEPS = 2
STEPS_A_PROBE = 4


def make(name: str) -> tuple[nn.Sequential, Tensor]:
    torch.manual_seed(0)
    if name == "large":
        return nn.Sequential(*common.make_model().children()), torch.randn(
            8 * MICRO_BATCHES, common.WIDTH
        )
    if name == "transformer":
        blocks = [nn.TransformerEncoderLayer(128, 4, 512, 0, batch_first=True) for _ in range(4)]
        return nn.Sequential(*blocks), torch.randn(2 * MICRO_BATCHES, 64, 128)
    rows = {"small": 8, "wide": 4096}[name]
    layers = [layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.Tanh())]
    return nn.Sequential(*layers), torch.randn(rows * MICRO_BATCHES, 64)


def passes_alone(half: nn.Module, model: nn.Sequential, data: Tensor) -> Callable[[], None]:
    """The probe: this stage's arithmetic, on what the other would have sent."""
    first, last = libddp.torch.split_sequential(model, 2)
    parts = data.chunk(MICRO_BATCHES)
    activations = [first(part).detach().requires_grad_() for part in parts]

    def loss_of(index: int) -> Tensor:
        return mse_loss(last(activations[index]), parts[index]) / MICRO_BATCHES

    gradients = [torch.autograd.grad(loss_of(i), each)[0] for i, each in enumerate(activations)]

    def step() -> None:
        for index, part in enumerate(parts):
            if dist.get_rank() == 0:
                torch.autograd.backward(half(part), gradients[index])
            else:
                torch.autograd.backward(loss_of(index))
                activations[index].grad = None

    return step


def prepare(way: str, half: nn.Module, model: nn.Sequential, data: Tensor) -> Callable[[], object]:
    library, kind = way.split("/")
    if library == "libddp":
        ours = libddp.torch.Pipeline(
            model,
            mse_loss,
            micro_batches=MICRO_BATCHES,
            schedule="1f1b" if kind == "1f1b" else "gpipe",
        )
        return lambda: ours.step(data, data)
    stage = PipelineStage(half, dist.get_rank(), 2, torch.device("cpu"))
    theirs = (Schedule1F1B if kind == "1f1b" else ScheduleGPipe)(stage, MICRO_BATCHES, mse_loss)
    if dist.get_rank() == 0:
        return lambda: theirs.step(data, return_outputs=False)
    return lambda: theirs.step(target=data, return_outputs=False)


def measure(name: str, steps: int) -> None:
    model, data = make(name)
    half = libddp.torch.split_sequential(model, 2)[dist.get_rank()]
    for part in data.chunk(MICRO_BATCHES):  # a larger product rounds differently, and flips ReLUs
        (mse_loss(model(part), part) / MICRO_BATCHES).backward()  # type: ignore[no-untyped-call]
    expected = [parameter.grad for parameter in half.parameters()]
    # All ways share the layers, which a rate of 0 keeps as they are at the usual cost.
    optimizer = torch.optim.SGD(half.parameters(), lr=0)
    ways = [f"{library}/{kind}" for kind in SCHEDULES for library in ("libddp", "gloo")]
    run = {way: prepare(way, half, model, data) for way in ways}
    run["alone"] = passes_alone(half, model, data)
    seconds: dict[str, list[float]] = {way: [] for way in run}
    for step in range(-WARM_UP_STEPS, steps):
        first = step % len(ways)
        for way in ways[first:] + ways[:first] + ["alone"] * (step % STEPS_A_PROBE == 0):
            libddp.world().barrier()
            start = time.perf_counter()
            optimizer.zero_grad()
            run[way]()
            optimizer.step()
            if step >= 0:
                seconds[way].append(time.perf_counter() - start)
            if step == 0:
                torch.testing.assert_close([p.grad for p in half.parameters()], expected)
    for way, times in seconds.items():
        common.report(f"{name}/{way}", common.median_of_slowest_rank(times))


def main(steps: str, *names: str) -> None:
    dist.init_process_group("gloo")
    for name in names:
        measure(name, max(int(steps) // 5, 1) if name == "large" else int(steps))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
