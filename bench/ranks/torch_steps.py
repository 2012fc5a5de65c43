"""Seconds per training step, with the ways taking turns. Arguments: MODEL STEPS WAY..."""

import operator
import statistics
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import libddp.torch
from bench.ranks import common
from bench.ranks.torch_models import blocks_of, make_batch, make_model

WARM_UP_STEPS = 3


def synchronise(model: nn.Module, way: str, gloo: Any) -> nn.Module:
    """bench/torch_backend.py lists the ways."""
    group: Any = gloo if "gloo" in way else dist.group.WORLD
    if way == "sync_gradients":
        libddp.torch.sync_gradients(model, comm=libddp.torch.communicator())
    elif way.startswith("stock"):
        wrapped = DistributedDataParallel(model, process_group=group)
        if way.endswith("arena"):
            wrapped.register_comm_hook(group, libddp.torch.arena_hook)
        elif way.endswith("silent"):
            wrapped.register_comm_hook(None, noop_hook)
        return wrapped
    elif way.startswith("fsdp2"):
        mesh = DeviceMesh.from_group(group, "cpu")
        for module in *blocks_of(model), model:
            sharded = fully_shard(module, mesh=mesh)
            sharded.set_allocate_memory_from_process_group_for_comm(way.endswith("arena"))
    return model


def check_gradients(models: dict[str, nn.Module], gloo: Any) -> None:
    """After one step from equal weights, each way must hold the mean of the local gradients."""
    gradients = {way: [p.grad for p in model.parameters()] for way, model in models.items()}
    gradients.pop("stock-silent", None)
    for index, local in enumerate(gradients.pop("none")):
        assert local is not None
        mean = local / dist.get_world_size()
        dist.all_reduce(mean, group=gloo)
        for of_way in gradients.values():
            found = of_way[index]
            whole = found.full_tensor() if isinstance(found, DTensor) else found
            torch.testing.assert_close(whole, mean, rtol=1e-3, atol=1e-5)


def main(name: str, steps: str, *ways: str) -> None:
    dist.init_process_group("ddp")
    gloo = dist.new_group(backend="gloo")
    inputs, targets = make_batch(name, dist.get_rank())
    models = {way: synchronise(make_model(name), way, gloo) for way in ways}
    optimizers = {way: common.make_optimizer(model) for way, model in models.items()}
    seconds: dict[str, list[float]] = {way: [] for way in ways}
    for step in range(WARM_UP_STEPS + int(steps)):
        first = step % len(ways)
        for way in ways[first:] + ways[:first]:
            dist.barrier()
            start = time.perf_counter()
            optimizers[way].zero_grad()
            loss = nn.functional.cross_entropy(models[way](inputs), targets)
            torch.autograd.backward(loss)
            optimizers[way].step()
            seconds[way].append(time.perf_counter() - start)
        if step == 0:
            check_gradients(models, gloo)
    slowest = {way: common.greatest_over_ranks(seconds[way][WARM_UP_STEPS:]) for way in ways}
    for way, found in slowest.items():
        common.report(way, statistics.median(found))
        # Within a round, so that a drift in the machine's speed cancels.
        common.report(f"{way}/added", statistics.median(map(operator.sub, found, slowest["none"])))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
