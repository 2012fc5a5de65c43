"""What `.grad` holds while no rank has the whole gradient.

With None there, torch's clipping would do nothing, and say nothing.
"""

from typing import Any, Self

import torch
from torch import Tensor

from libddp import StateError

from .. import _internals

_aten = torch.ops.aten


class Note:
    """What has happened to a placeholder or to its aliases."""

    __slots__ = ("arrived", "is_zeroed", "name")

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_zeroed = False
        self.arrived: Tensor | None = None  # what autograd meant to add to it


class SpreadGradient(Tensor):
    """Has a shape but no values. It can be zeroed, and a backward pass can add to it."""

    note: Note

    def __new__(cls, like: Tensor, note: Note) -> Self:
        placeholder = _internals.without_values(cls, like)
        placeholder.note = note
        return placeholder

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<the gradient of '{self.note.name}', which is spread over the ranks or servers>"

    __torch_function__ = _internals.no_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is _aten._foreach_zero_.default:
            for tensor in args[0]:
                tensor.zero_()
            return None
        found = _internals.leaves((args, kwargs))
        own = next(tensor for tensor in found if isinstance(tensor, SpreadGradient))
        if func is _aten.detach.default:
            return SpreadGradient(own, own.note)
        if func is _aten.zero_.default:
            own.note.is_zeroed = True
            return own
        if func in (_aten.add_.Tensor, _aten.add.Tensor) and _internals.is_accumulating():
            own.note.arrived = args[1].detach().clone()
            return own
        raise StateError(
            f"The gradient of '{own.note.name}' is spread over the ranks or servers, so {func} "
            "cannot use it. Clip and scale with libddp.torch's clip_grad_norm_, clip_grad_value_ "
            "and GradScaler, and step only the optimizer that sync_gradients was given. For "
            "anything else that needs .grad, use strategy='allreduce'."
        )
