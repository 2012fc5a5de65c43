"""Cuts a sequential model into stages."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from libddp import ArgumentError, UnsupportedError
from libddp.pipeline import split_layers

from .. import _internals
from .._batch_norm import SyncBatchNorm
from ._batches import tensors_in


def split_sequential(
    model: nn.Sequential, stages: int, costs: Sequence[float] | None = None
) -> list[nn.Sequential]:
    """The most balanced stages. They share the model's layers, and keep their names.

    `costs` has a number for each layer, such as `count_flops` gives. The default is the number of
    its parameters, which balances memory.
    """
    layers = layers_of(model)
    if costs is None:
        costs = [sum(p.numel() for p in layer.parameters()) for _, layer in layers]
    elif len(costs) != len(layers):
        raise ArgumentError(
            f"There are {len(costs)} costs for {len(layers)} layers. Give one each."
        )
    return [nn.Sequential(OrderedDict(layers[part])) for part in split_layers(costs, stages)]


def count_flops(model: nn.Sequential, sample: Any) -> list[float]:
    """Each layer's operations in a forward pass: torch's count, and one for each value it gives.

    Unlike a timing, this is the same on all ranks. The model and the sample may be on "meta".
    """
    from torch.utils.flop_counter import FlopCounterMode  # takes long to import

    costs = []
    with leaving_no_trace(model):
        for _, layer in layers_of(model):
            with FlopCounterMode(display=False) as counter:
                sample = layer(sample)
            values = sum(tensor.numel() for tensor in tensors_in(sample))
            costs.append(float(counter.get_total_flops() + values))
    return costs


@contextlib.contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """For a trial run, which moves neither running statistics nor random numbers."""
    modes = [(module, module.training) for module in model.modules()]
    gpus = list({p.device for p in model.parameters() if p.is_cuda})
    try:
        with torch.no_grad(), torch.random.fork_rng(gpus):
            model.eval()
            yield
    finally:
        for module, mode in modes:
            module.training = mode


def layers_of(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Unlike named_children, this lists a layer as often as it runs."""
    if not isinstance(model, nn.Sequential) or type(model).forward is not nn.Sequential.forward:
        raise ArgumentError(
            f"A {type(model).__name__} has a forward pass of its own, so it cannot be cut into "
            "stages. Pass a torch.nn.Sequential of its layers."
        )
    if name := next(
        iter({**_internals.own_parameters(model), **_internals.own_buffers(model)}), ""
    ):
        raise ArgumentError(f"'{name}' belongs to no layer of the Sequential. Move it into one.")
    return [(name, layer) for name, layer in _internals.children(model) if layer is not None]


def read_stages(
    model: nn.Sequential | Sequence[nn.Sequential], stages: int | None, ranks: int
) -> list[nn.Sequential]:
    if not isinstance(model, list | tuple):
        parts = split_sequential(model, ranks if stages is None else stages)  # type: ignore[arg-type]
    elif stages in (None, len(model)):
        parts = list(model)
    else:
        raise ArgumentError(f"The model is a list of {len(model)} stages, but stages is {stages}.")
    owners: dict[str, int] = {}
    for stage, part in enumerate(parts):
        for name, _ in layers_of(part):
            if owners.setdefault(name, stage) != stage:
                raise ArgumentError(
                    f"Stages {owners[name]} and {stage} both have a layer named '{name}'. Pass "
                    "slices of one Sequential, such as [model[:3], model[3:]]."
                )
        for name, module in part.named_modules():
            if isinstance(module, SyncBatchNorm | nn.SyncBatchNorm):
                raise UnsupportedError(
                    f"'{name}' is a SyncBatchNorm, but a pipeline's replicas run their "
                    "micro-batches independently. Use another normalisation."
                )
    return parts
