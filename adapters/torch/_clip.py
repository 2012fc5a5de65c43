"""Gradient clipping that takes its norm from the fused pass."""

import math
from collections.abc import Iterable
from typing import Literal

import torch
from torch import Tensor

from libddp import ArgumentError, NotFiniteError, Statistics

from . import _internals, _tensors
from ._reduced import gradients_of
from ._shares import shares_of


@_internals.never_compiled
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """As torch.nn.utils.clip_grad_norm_, but gradients that are not finite are left alone.

    It does not communicate, and reads no gradient that is as `backward()` left it.
    """
    limit, by = _read_limit("max_norm", max_norm), float(norm_type)
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    gradients, found = _survey(listed)
    dtypes = {gradient.dtype for gradient in gradients.values()}
    # The library sees a complex number as two real ones, which only the 2-norm allows.
    if by != 2 and (by != math.inf or any(dtype.is_complex for dtype in dtypes)):
        return torch.nn.utils.clip_grad_norm_(listed, limit, by, error_if_nonfinite, foreach)
    if found.not_finite and error_if_nonfinite:
        raise NotFiniteError(
            f"The gradient of '{found.name}' is not finite, so its norm cannot be clipped. Skip "
            "the step, or pass error_if_nonfinite=False."
        )
    norm = found.norm if by == 2 else found.max_abs
    _clip_if_over(gradients, limit, found, by, norm + 1e-6)
    is_double = torch.float64 in dtypes or torch.complex128 in dtypes
    return torch.tensor(norm, dtype=torch.float64 if is_double else torch.float32, device="cpu")


@_internals.never_compiled
def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """As torch.nn.utils.clip_grad_value_, but gradients that are not finite are left alone."""
    limit = _read_limit("clip_value", clip_value)
    gradients, found = _survey([parameters] if isinstance(parameters, Tensor) else parameters)
    _clip_if_over(gradients, limit, found, "value", found.max_abs)


def _read_limit(name: str, value: float) -> float:
    if not float(value) >= 0:
        raise ArgumentError(f"{name} is {value!r}. It must be 0 or more.")
    return float(value)


def _survey(parameters: Iterable[Tensor]) -> tuple[dict[str, Tensor], Statistics]:
    gradients: dict[str, Tensor] = {}
    total = Statistics()
    for number, share in enumerate(shares_of(parameters)):
        reduced = share.reduced
        is_fused = share.is_whole and share.is_unchanged
        if reduced is not None and reduced.early:
            # Before unscale_(), the caller's limit is meant for scaled gradients.
            reduced.restore_scale(share.parameters.values())
            is_fused = False
        own = gradients_of(share.parameters)
        found = reduced.statistics if reduced and is_fused else _tensors.measure(own)
        gradients |= {f"{name} of model {number}": gradient for name, gradient in own.items()}
        if found.not_finite and not total.not_finite:
            total = found
        elif not total.not_finite:
            squares = total.sum_of_squares + found.sum_of_squares
            total = Statistics(squares, max(total.max_abs, found.max_abs))
    return gradients, total


def _clip_if_over(
    gradients: dict[str, Tensor],
    limit: float,
    found: Statistics,
    by: float | Literal["value"],
    size: float,
) -> None:
    """Gradients within the limit are not even lent, so that they still count as unchanged."""
    if size > limit and not found.not_finite:
        _tensors.clip(gradients, limit, found, by)
