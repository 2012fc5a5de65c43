"""One rank of bench.gpu.training. Rank 0 prints the figures as JSON."""

import argparse
import copy
import json
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import libddp.torch

WIDTH, LAYERS, TOKENS = 512, 8, 512  # 25.2M parameters in 96 tensors
MEBIBYTE = 1 << 20


def transformer() -> nn.Module:
    torch.manual_seed(0)
    layers = [
        nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
        for _ in range(LAYERS)
    ]
    return nn.Sequential(*layers).cuda()


class Way:
    """bfloat16, or with a scaler float16 and clipping. The optimizer is fused."""

    def __init__(
        self, model: nn.Module, scaler: Any = None, clip: Callable[..., object] | None = None
    ) -> None:
        self.model, self.scaler, self.clip = model, scaler, clip
        self.parameters = list(model.parameters())
        self.optimizer = torch.optim.SGD(self.parameters, lr=1e-2, momentum=0.9, fused=True)

    def step(self, batch: Tensor) -> None:
        self.optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16 if self.scaler else torch.bfloat16):
            loss = self.model(batch).float().square().mean()
        if self.clip is None:
            loss.backward()
            self.optimizer.step()
            return
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        self.clip(self.parameters, 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def milliseconds(self, batch: Tensor, steps: int) -> float:
        torch.cuda.synchronize()
        libddp.world().barrier()
        started = time.perf_counter()
        for _ in range(steps):
            self.step(batch)
        torch.cuda.synchronize()
        return (time.perf_counter() - started) * 1e3 / steps

    def weights(self) -> Tensor:
        return nn.utils.parameters_to_vector(self.parameters).detach()


def make_ways(model: nn.Module, bucket_sizes: list[int]) -> dict[str, Way]:
    ours = dist.new_group(backend="ddp")

    def wrapped(group: Any, mebibytes: int = 25) -> nn.Module:
        return DistributedDataParallel(
            copy.deepcopy(model),
            process_group=group,
            bucket_cap_mb=mebibytes,
            gradient_as_bucket_view=True,
        )

    def synced(bucket_bytes: int | None = None) -> nn.Module:
        libddp.torch.sync_gradients(own := copy.deepcopy(model), bucket_bytes=bucket_bytes)
        return own

    ways = {
        "no synchronisation": Way(copy.deepcopy(model)),
        "DDP, NCCL": Way(wrapped(None)),
        "DDP, NCCL, 8 MiB buckets": Way(wrapped(None, 8)),
        'DDP, "ddp"': Way(wrapped(ours)),
        "sync_gradients": Way(synced()),
        "float16: DDP, NCCL": Way(
            wrapped(None), torch.amp.GradScaler("cuda", 1024), nn.utils.clip_grad_norm_
        ),
        "float16: sync_gradients": Way(
            synced(), libddp.torch.GradScaler("cuda", 1024), libddp.torch.clip_grad_norm_
        ),
    }
    for size in bucket_sizes:
        ways[f"sync_gradients, {size} MiB buckets"] = Way(synced(size * MEBIBYTE))
    return ways


def check(ways: dict[str, Way], start: Tensor) -> None:
    """Each way has moved the weights as DDP with NCCL has, and to the same bits on all ranks."""
    for name, way in ways.items():
        if name == "no synchronisation":
            continue
        expected = ways["float16: DDP, NCCL" if way.scaler else "DDP, NCCL"].weights()
        error = (way.weights() - expected).norm() / (expected - start).norm()
        if not error < 0.02:
            raise SystemExit(f"{name}: its update differs from DDP's by {error:.1%}.")
        libddp.world().check_replicas({name: way.weights()})


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--texts", type=int, nargs="+", required=True)
    parser.add_argument("--bucket-sizes", type=int, nargs="*", default=[])
    options = parser.parse_args()
    world = libddp.world()
    if world.size > torch.cuda.device_count():
        os.environ.update(NCCL_HOSTID=f"host-{world.rank}", NCCL_SOCKET_IFNAME="lo")
    torch.cuda.set_device(world.rank % torch.cuda.device_count())
    torch.backends.cuda.enable_cudnn_sdp(False)  # it takes seconds to load
    dist.init_process_group("nccl")
    model = transformer()
    ways = make_ways(model, options.bucket_sizes)
    torch.manual_seed(1 + world.rank)

    figures = {}
    for texts in options.texts:
        batch = torch.randn(texts, TOKENS, WIDTH, device="cuda")
        for way in ways.values():
            way.milliseconds(batch, 3)  # DDP rebuilds its buckets in the second step
        times = torch.empty(len(ways), options.rounds, dtype=torch.float64)
        turns = list(enumerate(ways.values()))
        for round in range(options.rounds):
            for row, way in turns[:: -1 if round % 2 else 1]:
                times[row, round] = way.milliseconds(batch, options.steps)
        world.allreduce(times, "max")
        figures[texts] = dict(zip(ways, map(statistics.median, times.tolist()), strict=True))
    check(ways, Way(model).weights())
    if world.rank == 0:
        print(json.dumps(figures))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
