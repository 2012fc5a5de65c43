"""Gradient clipping that takes its norm from the fused pass."""

import math
from collections.abc import Iterable
from typing import Literal

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from libddp import ArgumentError, NotFiniteError, Statistics, UnsupportedError

from . import _internals, _tensors
from ._device import CPU, DeviceStatistics
from ._reduced import gradients_of
from ._shares import Share, shares_of
from ._spread import SpreadShare, split_spread


@_internals.never_compiled
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """As torch.nn.utils.clip_grad_norm_, but gradients that are not finite are left alone.

    It does not communicate. On the CPU it reads no gradient that is as `backward()` left it, and
    on a GPU it does not wait.
    """
    limit, by = _read_limit("max_norm", max_norm), float(norm_type)
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    spread, whole = split_spread(listed)
    shares = _shares_to_clip(whole)
    dtypes = {p.grad.dtype for p in listed if p.grad is not None}
    # The library sees a complex number as two real ones, which only the 2-norm allows.
    if by != 2 and (by != math.inf or any(dtype.is_complex for dtype in dtypes)):
        if spread:
            raise UnsupportedError(
                f"The {by:g}-norm of these gradients is not known, since they are spread over the "
                "ranks or servers. Pass norm_type=2, or for real numbers math.inf."
            )
        return torch.nn.utils.clip_grad_norm_(listed, limit, by, error_if_nonfinite, foreach)
    is_double = torch.float64 in dtypes or torch.complex128 in dtypes
    dtype = torch.float64 if is_double else torch.float32
    if _are_on_one_gpu(shares) and not spread and not error_if_nonfinite:
        on_gpu = _clip_on_gpu(shares, limit, by)
        return (on_gpu.norm if by == 2 else on_gpu.max_abs).to(dtype)
    found = _survey(shares, spread, by)
    if found.not_finite and error_if_nonfinite:
        raise NotFiniteError(
            f"The gradient of '{found.name}' is not finite, so its norm cannot be clipped. Skip "
            "the step, or pass error_if_nonfinite=False."
        )
    norm = found.norm if by == 2 else found.max_abs
    _clip_if_over(shares, spread, limit, found, by, norm + 1e-6)
    device = next((p.device for p in listed if p.grad is not None), CPU)
    return torch.tensor(norm, dtype=dtype, device=device)


@_internals.never_compiled
def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """As torch.nn.utils.clip_grad_value_, but gradients that are not finite are left alone."""
    limit = _read_limit("clip_value", clip_value)
    spread, whole = split_spread([parameters] if isinstance(parameters, Tensor) else parameters)
    shares = _shares_to_clip(whole)
    if _are_on_one_gpu(shares) and not spread:
        _clip_on_gpu(shares, limit, "value")
    else:
        found = _survey(shares, spread, "value")
        _clip_if_over(shares, spread, limit, found, "value", found.max_abs)


def _read_limit(name: str, value: float) -> float:
    if not float(value) >= 0:
        raise ArgumentError(f"{name} is {value!r}. It must be 0 or more.")
    return float(value)


def _shares_to_clip(parameters: Iterable[Tensor]) -> list[Share]:
    shares = shares_of(parameters)
    for number, share in enumerate(shares):
        if share.reduced is not None and share.reduced.early:
            # Before unscale_(), the caller's limit is meant for scaled gradients.
            share.reduced.restore_scale(share.parameters.values())
            shares[number] = share._replace(is_unchanged=False)
    return shares


def _are_on_one_gpu(shares: list[Share]) -> bool:
    return len({share.device for share in shares}) == 1 and shares[0].device.type == "cuda"


def _clip_on_gpu(
    shares: list[Share], limit: float, by: float | Literal["value"]
) -> DeviceStatistics:
    """Measures afresh: the host cannot look for a write through `.data`, and the pass is short."""
    tensors: list[Tensor] = []
    for share in shares:
        gradients = list(gradients_of(share.parameters).values())
        if share.reduced is not None and share.is_whole and share.is_unchanged:
            increment_version(gradients)
            gradients = share.reduced.whole
        tensors += gradients
    named = {f"gradient {number}": tensor for number, tensor in enumerate(tensors)}
    found = _tensors.measure_on_gpu(named, shares[0].device)
    if named:
        _tensors.clip(named, limit, found, by)
    return found


def _survey(
    shares: list[Share], spread: list[SpreadShare], by: float | Literal["value"]
) -> Statistics:
    parts = [share.statistics(by) for share in spread]
    for share in shares:
        is_fused = share.is_whole and share.is_unchanged
        found = share.reduced.statistics if share.reduced and is_fused else None
        if not isinstance(found, Statistics):
            found = _tensors.measure(gradients_of(share.parameters))
        parts.append(found)
    total = Statistics()
    for found in parts:
        if found.not_finite and not total.not_finite:
            total = found
        elif not total.not_finite:
            squares = total.sum_of_squares + found.sum_of_squares
            total = Statistics(squares, max(total.max_abs, found.max_abs))
    return total


def _clip_if_over(
    shares: list[Share],
    spread: list[SpreadShare],
    limit: float,
    found: Statistics,
    by: float | Literal["value"],
    size: float,
) -> None:
    """Gradients within the limit are not even lent, so that they still count as unchanged."""
    if size > limit and not found.not_finite:
        for share in shares:
            _tensors.clip(gradients_of(share.parameters), limit, found, by)
        for other in spread:
            other.clip(limit, found, by)
