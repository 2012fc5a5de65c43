"""The library's passes over lists of tensors, for torch's layouts and dtypes."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

import libddp
from libddp import ArgumentError, LossScaler, Statistics

from . import _internals
from ._device import CPU, DeviceStatistics, Found, stream_of
from ._inventory import dense_strides
from ._wire import capsule_of

_REAL = {torch.float32, torch.bfloat16, torch.float16, torch.float64}


def device_of(tensors: Mapping[str, Tensor]) -> torch.device:
    """The library refuses a list that lies on several."""
    return next((tensor.device for tensor in tensors.values()), CPU)


def measure(tensors: Mapping[str, Tensor]) -> Statistics:
    """Waits for a GPU, as `scale` does."""
    return scale(tensors, 1)


def scale(tensors: Mapping[str, Tensor], factor: float) -> Statistics:
    with _lent(tensors, writes=factor != 1) as arrays:
        return libddp.scale_tensors(arrays, factor, stream=stream_of(device_of(tensors)))


def measure_on_gpu(
    tensors: Mapping[str, Tensor], device: torch.device, unscale: LossScaler | None = None
) -> DeviceStatistics:
    found = DeviceStatistics.empty(device)
    with _lent(tensors, writes=unscale is not None) as arrays:
        libddp.scale_tensors(
            arrays, statistics=capsule_of(found.values), unscale=unscale, stream=stream_of(device)
        )
    return found


def clip(
    tensors: Mapping[str, Tensor], limit: float, found: Found, by: float | Literal["value"]
) -> None:
    statistics = found if isinstance(found, Statistics) else capsule_of(found.values)
    with _lent(tensors, writes=True) as arrays:
        libddp.clip_tensors(arrays, limit, statistics, by=by, stream=stream_of(device_of(tensors)))


@_internals.never_compiled
def copy_tensors(tensors: Iterable[Tensor], out: Iterable[Tensor], factor: float = 1.0) -> Found:
    """Sets each of `out` to `factor` times its tensor, as to and from master weights.

    Their dtypes may differ among float32, float16 and bfloat16. Returns the result's statistics,
    which on a GPU are tensors there.
    """
    sources, targets = list(tensors), list(out)
    for index, (source, target) in enumerate(zip(sources, targets, strict=False)):
        for tensor in source, target:
            if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided:
                raise ArgumentError(
                    f"Pair {index} has a {type(tensor).__name__}. Pass only dense tensors."
                )
        if source.shape != target.shape:
            raise ArgumentError(
                f"Pair {index} has the shapes {list(source.shape)} and {list(target.shape)}. "
                "Give both the same."
            )
        if dense_strides(source) != (strides := dense_strides(target)):
            sources[index] = source.new_empty_strided(source.shape, strides).copy_(source.detach())
    with (
        _lent({f"tensors[{i}]": t for i, t in enumerate(sources)}, writes=False) as arrays,
        _lent({f"out[{i}]": t for i, t in enumerate(targets)}, writes=True) as outputs,
    ):
        if not targets or not targets[0].is_cuda:
            return libddp.copy_tensors(arrays, outputs, factor)
        found, stream = DeviceStatistics.empty(targets[0].device), stream_of(targets[0].device)
        libddp.copy_tensors(
            arrays, outputs, factor, statistics=capsule_of(found.values), stream=stream
        )
        return found


@contextlib.contextmanager
def _lent(tensors: Mapping[str, Tensor], *, writes: bool) -> Iterator[dict[str, Any]]:
    """Each tensor's values in the order of its dense_strides. A sparse one is coalesced."""
    arrays, stand_ins = {}, []
    for name, tensor in tensors.items():
        if (
            tensor.dtype in _REAL
            and not tensor.is_sparse
            and tensor.is_contiguous()
            and not tensor.is_neg()
        ):
            arrays[name] = capsule_of(tensor)  # the usual case, for which no view need be made
            continue
        values = _internals.sparse_parts(tensor)[1] if tensor.is_sparse else tensor.detach()
        is_dense = values.is_contiguous() or dense_strides(values) == values.stride()
        if not is_dense or values.is_conj() or values.is_neg():
            copy = values.new_empty_strided(values.shape, dense_strides(values)).copy_(values)
            stand_ins.append((values, copy))
            values = copy
        flat = values if values.is_contiguous() else values.as_strided((values.numel(),), (1,))
        arrays[name] = capsule_of(torch.view_as_real(flat) if flat.is_complex() else flat)
    yield arrays
    if writes:
        for values, copy in stand_ins:
            values.copy_(copy)
        increment_version(list(tensors.values()))
