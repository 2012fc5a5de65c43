"""Seconds for what follows a backward pass, with the ways taking turns. Arguments: ROUNDS PEER"""

import math
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import libddp
import libddp.torch
from bench.ranks import common

SCALE = 1024.0
WARM_UP_ROUNDS = 2
SIZES = [common.WIDTH**2, common.WIDTH] * common.LAYERS
GLOO_BUCKET = 25 << 18  # values, as in DistributedDataParallel


class Way(NamedTuple):
    gradients: Callable[[], list[Tensor]]
    run: Callable[[], object]
    factor: float  # the result over the pattern, of which rank r has r + 1 times SCALE


def with_buckets(
    comm: libddp.Communicator, limits: dict[str, tuple[float, float]]
) -> dict[str, Way]:
    buckets = libddp.Buckets(comm)
    indices = [buckets.declare(f"tensor {i}", size, "float32") for i, size in enumerate(SIZES)]
    buckets.commit()
    gradients = [torch.frombuffer(buckets.gradient(i), dtype=torch.float32) for i in indices]
    scaler = libddp.LossScaler(SCALE)
    wholes = [buckets.bucket(i) for i in range(buckets.bucket_count)]

    def fused() -> None:
        buckets.begin(loss_scale=scaler.scale)
        for index in reversed(indices):
            buckets.ready(index)
        buckets.finish()
        assert not buckets.statistics().not_finite

    def clipped(limit: float) -> None:
        fused()
        assert scaler.update(buckets.statistics())
        buckets.clip(limit)

    def plain() -> None:
        for whole in wholes:
            comm.allreduce(whole)

    def two_passes() -> None:
        plain()
        torch._foreach_mul_(gradients, 0.5)

    return {
        "two-passes": Way(lambda: gradients, two_passes, 1.5 * SCALE),
        "plain": Way(lambda: gradients, plain, 3 * SCALE),
        "fused": Way(lambda: gradients, fused, 1.5),
    } | {
        f"buckets-{name}": Way(lambda: gradients, partial(clipped, limit), factor)
        for name, (limit, factor) in limits.items()
    }


def with_gradients() -> tuple[torch.nn.Module, Callable[[], list[Tensor]], list[Tensor]]:
    """A model whose gradients lie in flat buckets, and those."""
    model = torch.nn.ParameterList(torch.zeros(size) for size in SIZES)
    flat = torch.zeros(sum(SIZES))
    for parameter, part in zip(model, torch.split(flat, SIZES), strict=True):
        parameter.grad = part
    return model, lambda: [p.grad for p in model], list(torch.split(flat, GLOO_BUCKET))


def with_libddp(limits: dict[str, tuple[float, float]]) -> dict[str, Way]:
    model, gradients, _ = with_gradients()
    libddp.torch.sync_gradients(model)
    parameters = list(model.parameters())
    optimizer, scaler = torch.optim.SGD(parameters), libddp.torch.GradScaler(init_scale=SCALE)

    def run(limit: float) -> None:
        # A backward pass that adds nothing to the gradients, and so only has them reduced.
        scaler.scale(parameters[1].sum() * 0).backward()
        scaler.unscale_(optimizer)
        libddp.torch.clip_grad_norm_(parameters, limit)
        scaler.update()

    return {
        f"libddp-{name}": Way(gradients, partial(run, limit), factor)
        for name, (limit, factor) in limits.items()
    }


def with_gloo(limits: dict[str, tuple[float, float]]) -> dict[str, Way]:
    model, gradients, buckets = with_gradients()
    parameters = list(model.parameters())
    # Twice the scale takes the mean too, which spares Gloo a pass.
    optimizer, scaler = torch.optim.SGD(parameters), torch.amp.GradScaler("cpu", 2 * SCALE)
    scaler.scale(torch.zeros(()))

    def run(limit: float) -> None:
        for work in [dist.all_reduce(bucket, async_op=True) for bucket in buckets]:
            work.wait()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(parameters, limit, foreach=True)
        scaler.update()

    return {
        f"gloo-{name}": Way(gradients, partial(run, limit), factor)
        for name, (limit, factor) in limits.items()
    }


def standing_alone(norm: float) -> dict[str, Way]:
    gradients, factor = [torch.zeros(size) for size in SIZES], dist.get_rank() + 1
    found, reciprocal = torch.zeros(()), torch.tensor(1 / SCALE)

    def ours() -> None:
        statistics = libddp.scale_tensors(gradients, 1 / SCALE)
        assert math.isclose(statistics.norm, factor * norm, rel_tol=1e-9)

    def theirs() -> None:
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, found, reciprocal)
        total = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        assert not found and math.isclose(total, factor * norm, rel_tol=1e-2)

    return {
        "alone": Way(lambda: gradients, ours, factor),
        "foreach": Way(lambda: gradients, theirs, factor),
    }


def main(rounds: str, peer: str) -> None:
    dist.init_process_group("gloo")
    comm = libddp.world()
    pattern = torch.randn(max(SIZES), generator=torch.Generator().manual_seed(0)).half().float()
    norm = math.sqrt(sum(pattern[:size].double().square().sum().item() for size in SIZES))
    limits = {"within": (10 * norm, 1.5), "clipped": (norm / 2, 0.5)}
    ways = with_buckets(comm, limits) | with_libddp(limits) | standing_alone(norm)
    ways |= with_gloo(limits) if peer == "gloo" else {}
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    names = list(ways)
    for turn in range(WARM_UP_ROUNDS + int(rounds)):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            way = ways[name]
            for gradient in way.gradients():
                torch.mul(pattern[: len(gradient)], SCALE * (comm.rank + 1), out=gradient)
            comm.barrier()
            start = time.perf_counter()
            way.run()
            seconds[name].append(time.perf_counter() - start)
            comm.barrier()
            for gradient in way.gradients() if turn == WARM_UP_ROUNDS - 1 else ():
                assert torch.allclose(gradient, way.factor * pattern[: len(gradient)], 1e-3), name
    for name in ways:
        common.report(name, common.median_of_slowest_rank(seconds[name][WARM_UP_ROUNDS:]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
