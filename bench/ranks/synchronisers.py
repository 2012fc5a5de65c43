"""The ways to make a model data-parallel, by name."""

import torch
from torch.nn.parallel import DistributedDataParallel


def synchronise(model: torch.nn.Module, way: str) -> torch.nn.Module:
    if way == "libddp":
        from libddp.torch import sync_gradients

        sync_gradients(model)
    elif way.startswith("gloo"):
        return DistributedDataParallel(model, gradient_as_bucket_view=way == "gloo-bucket-view")
    return model
