"""Batches, which are tensors in tuples, lists and dicts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from libddp import ArgumentError
from libddp.pipeline._runner import count_rows

from .._inventory import dtype_name


def map_tensors(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """All have the same structure. Whatever is no tensor is taken from the first."""
    if isinstance(first, Tensor):
        return function(first, *others)
    if isinstance(first, Mapping):
        return {
            key: map_tensors(function, item, *(other[key] for other in others))
            for key, item in first.items()
        }
    if isinstance(first, tuple | list):
        items = [map_tensors(function, *each) for each in zip(first, *others, strict=True)]
        return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)
    return first


def tensors_in(batch: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, batch)
    return found


def samples_in(what: str, batch: Any) -> int | None:
    rows = count_rows(what, [tensor.shape for tensor in tensors_in(batch)])
    if rows is None and batch is not None:
        raise ArgumentError(
            f"The {what} are a {type(batch).__name__} with no tensor to cut into micro-batches. "
            "Pass tensors, alone or in tuples, lists and dicts."
        )
    return rows


def take_rows(batch: Any, rows: slice, device: torch.device) -> Any:
    def take(tensor: Tensor) -> Tensor:
        part = tensor[rows] if tensor.ndim else tensor
        # Slices share a version, so a layer that works in place would spoil the others' graphs.
        return (part if part.requires_grad else part.data).to(device)

    return map_tensors(take, batch)


def concatenate(batches: Sequence[Any]) -> Any:
    def join(*parts: Tensor) -> Tensor:
        return torch.cat(parts) if parts[0].ndim else torch.stack(parts)

    return map_tensors(join, *batches)


def name_of(dtype: torch.dtype | str, shape: Sequence[int]) -> str:
    return f"{dtype if isinstance(dtype, str) else dtype_name(dtype)}{list(shape)}"
