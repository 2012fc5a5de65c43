"""Gathers the ranks' outputs in the order of the dataset."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from libddp import ArgumentError, Communicator

from .._messages import gather_bytes

Part = tuple[list[Any], Any]
"""A batch's outputs, after a key for each of its samples by which they sort."""


def plain_outputs(outputs: Any, samples: int) -> Any:
    """Host tensors in plain dicts and tuples, which load without running code."""
    if isinstance(outputs, Mapping):
        return {key: plain_outputs(part, samples) for key, part in outputs.items()}
    if isinstance(outputs, list | tuple):
        return tuple(plain_outputs(part, samples) for part in outputs)
    if outputs is None:
        return None
    if not isinstance(outputs, Tensor) or outputs.shape[:1] != (samples,):
        found = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
        raise ArgumentError(
            f"A batch of {samples} samples gave an output of {found}. Predictions are tensors "
            "with a row for each sample: pass predict() a function that picks those."
        )
    return outputs.detach().to("cpu", copy=True)  # a view would keep its whole storage


def gather_in_order(comm: Communicator, own: list[Part]) -> Any:
    buffer = io.BytesIO()
    torch.save(own, buffer)
    parts: list[Part] = []
    for data in gather_bytes(comm, "libddp.trainer predictions", buffer.getvalue()):
        parts += torch.load(io.BytesIO(data), weights_only=True)
    if not parts:
        return torch.empty(0)
    keys = [key for batch_keys, _ in parts for key in batch_keys]
    return _join([outputs for _, outputs in parts], sorted(range(len(keys)), key=keys.__getitem__))


def _join(batches: Sequence[Any], order: list[int]) -> Any:
    first = batches[0]
    if isinstance(first, dict):
        return {key: _join([batch[key] for batch in batches], order) for key in first}
    if isinstance(first, tuple):
        return tuple(_join(column, order) for column in zip(*batches, strict=True))
    if first is None:
        return None
    if all(batch.shape[1:] == first.shape[1:] for batch in batches):
        return torch.cat(list(batches))[order]
    rows = [row for batch in batches for row in batch]  # such as padded sequences
    return [rows[place] for place in order]
