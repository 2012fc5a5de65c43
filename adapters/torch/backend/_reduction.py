"""How libddp carries out each of torch's ReduceOps on each dtype."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from libddp import ArgumentError

from ._internals import premultiplier

_OPS = {
    "SUM": "sum",
    "PREMUL_SUM": "sum",
    "AVG": "avg",
    "PRODUCT": "prod",
    "MIN": "min",
    "MAX": "max",
    "BAND": "bit_and",
    "BOR": "bit_or",
    "BXOR": "bit_xor",
}
_BITWISE = ("BAND", "BOR", "BXOR")
_ON_BOOL = {"SUM": "bit_or", "MAX": "bit_or", "PRODUCT": "bit_and", "MIN": "bit_and"}
_WIDER = {torch.int16: torch.int32, torch.uint16: torch.int32, torch.uint32: torch.int64}


class Reduction(NamedTuple):
    op: str
    is_direct: bool  # libddp reduces the tensor as it is
    view: torch.dtype | None = None  # the bytes are read as this
    wide: torch.dtype | None = None  # the values are converted to this
    factor: float | Tensor | None = None


def reduction_of(op: ReduceOp, dtype: torch.dtype) -> Reduction:
    kind = op.op
    found, has_factor = _look_up(kind, dtype)
    if has_factor:
        return Reduction(found.op, False, found.view, found.wide, premultiplier(op))
    return found


def _allowed(dtype: torch.dtype) -> list[str]:
    if dtype.is_complex:
        return ["SUM", "AVG", "PREMUL_SUM"]
    if dtype.is_floating_point:
        return [name for name in _OPS if name not in _BITWISE]
    if dtype == torch.bool:
        return [*_ON_BOOL, *_BITWISE]
    if dtype == torch.uint64:
        return ["SUM", "PRODUCT", *_BITWISE]
    return [name for name in _OPS if name != "PREMUL_SUM"]


@functools.cache
def _look_up(kind: ReduceOp.RedOpType, dtype: torch.dtype) -> tuple[Reduction, bool]:
    name = kind.name
    if name not in _allowed(dtype):
        raise ArgumentError(
            f"ReduceOp.{name} is not defined for {dtype}. Convert the tensor, or use "
            f"{', '.join(_allowed(dtype))}."
        )
    op = _ON_BOOL.get(name, _OPS[name]) if dtype == torch.bool else _OPS[name]
    view = dtype.to_real() if dtype.is_complex else torch.int64 if dtype == torch.uint64 else None
    wide = torch.float32 if dtype.is_floating_point and dtype.itemsize == 1 else _WIDER.get(dtype)
    return Reduction(op, view is None and wide is None, view, wide), name == "PREMUL_SUM"
