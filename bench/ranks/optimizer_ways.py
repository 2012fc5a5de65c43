"""The ways to train with AdamW on several ranks, by name."""

from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel

from libddp.torch import GradientSync, sync_gradients

SETTINGS: dict[str, Any] = {"lr": 1e-5, "fused": True}


class Training(NamedTuple):
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    sync: GradientSync | None = None

    def state_bytes(self) -> int:
        local = getattr(self.optimizer, "optim", self.optimizer)
        kept = sum(value.nbytes for state in local.state.values() for value in state.values())
        return int(kept) + (self.sync.state_bytes if self.sync else 0)


def set_up(model: torch.nn.Module, way: Any) -> Training:
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), **SETTINGS)
    if not way.startswith("gloo"):
        return Training(model, optimizer, sync_gradients(model, strategy=way, optimizer=optimizer))
    if way == "gloo-zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, **SETTINGS
        )
    return Training(DistributedDataParallel(model, gradient_as_bucket_view=True), optimizer)
