"""The collectives as `torch.ops.libddp.*`: out of place, differentiable, and traceable.

`group` is a process group's `group_name`, or "" for the default. Blocks lie along dimension 0. The
gradients are those of the sum of all ranks' losses.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import _planners
from ._channel import Channel, Planner
from ._group import channel_of
from ._internals import group_named, keep_in_order

_OPS = {
    "sum": dist.ReduceOp.SUM,
    "avg": dist.ReduceOp.AVG,
    "prod": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
    "bit_and": dist.ReduceOp.BAND,
    "bit_or": dist.ReduceOp.BOR,
    "bit_xor": dist.ReduceOp.BXOR,
}
_LINEAR = ("sum", "avg")


class _Options:
    """What the planners read of torch's options. They raise the errors, so all ranks get them."""

    asyncOp = False
    timeout = dist.BarrierOptions().timeout

    def __init__(self, op: str, root: int) -> None:
        self.op = op
        self.rootRank = root

    @property
    def reduceOp(self) -> dist.ReduceOp:
        if self.op not in _OPS:
            raise ValueError(f"op is {self.op!r}. Pass one of {', '.join(map(repr, _OPS))}.")
        return dist.ReduceOp(_OPS[self.op])


def _channel(group: str) -> Channel:
    return channel_of(group_named(group) if group else None)


def _run(group: str, planner: Planner, *arguments: Any, op: str = "sum", root: int = 0) -> None:
    _channel(group).collective(planner, *arguments, _Options(op, root))


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _same(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


def _all_blocks(tensor: Tensor, group: str) -> Tensor:
    rows, *rest = tensor.shape or (1,)
    return tensor.new_empty((rows * _channel(group).comm.size, *rest))


def _one_block(tensor: Tensor, group: str) -> Tensor:
    size = _channel(group).comm.size
    if tensor.dim() == 0 or tensor.shape[0] % size != 0:
        raise ValueError(
            f"{size} ranks cannot share a tensor of shape {list(tensor.shape)} equally. Pad its "
            "first dimension."
        )
    return tensor.new_empty((tensor.shape[0] // size, *tensor.shape[1:]))


def _operator(function: Callable[..., Tensor]) -> Any:
    operator = torch.library.custom_op(f"libddp::{function.__name__}", function, mutates_args=())
    keep_in_order(operator)
    return operator


@_operator
def all_reduce(tensor: Tensor, op: str = "sum", group: str = "") -> Tensor:
    result = _copy(tensor)
    _run(group, _planners.allreduce, [result], op=op)
    return result


@_operator
def reduce(tensor: Tensor, op: str = "sum", root: int = 0, group: str = "") -> Tensor:
    """Zeros on the other ranks."""
    result = _copy(tensor)
    _run(group, _planners.reduce, [result], op=op, root=root)
    return result if _channel(group).comm.rank == root else result.zero_()


@_operator
def reduce_scatter(tensor: Tensor, op: str = "sum", group: str = "") -> Tensor:
    result = _one_block(tensor, group)
    _run(group, _planners.reduce_scatter_single, result, tensor, op=op)
    return result


@_operator
def broadcast(tensor: Tensor, root: int = 0, group: str = "") -> Tensor:
    result = _copy(tensor) if _channel(group).comm.rank == root else _same(tensor)
    _run(group, _planners.broadcast, [result], root=root)
    return result


@_operator
def all_gather(tensor: Tensor, group: str = "") -> Tensor:
    result = _all_blocks(tensor, group)
    _run(group, _planners.all_gather_single, result, tensor)
    return result


@_operator
def gather(tensor: Tensor, root: int = 0, group: str = "") -> Tensor:
    """Zeros on the other ranks."""
    result = _all_blocks(tensor, group)
    _run(group, _planners.gather_single, result, tensor, root=root)
    return result if _channel(group).comm.rank == root else result.zero_()


@_operator
def scatter(tensor: Tensor, root: int = 0, group: str = "") -> Tensor:
    """Only the shape of the other ranks' tensors matters."""
    result = _one_block(tensor, group)
    blocks = list(tensor.tensor_split(_channel(group).comm.size))
    _run(group, _planners.scatter, [result], [blocks], root=root)
    return result


@_operator
def all_to_all(tensor: Tensor, group: str = "") -> Tensor:
    result = _same(tensor)
    _run(group, _planners.all_to_all_single, result, tensor, [], [])
    return result


def _through_reduction(ctx: Any, op: str, group: str, of_total: Tensor) -> Tensor:
    """The gradient of this rank's operand, given that of the whole result."""
    comm = _channel(group).comm
    if op in _LINEAR:
        return of_total / comm.size if op == "avg" else of_total
    [own] = ctx.saved_tensors
    operands: Tensor = all_gather(own.unsqueeze(0), group)
    if op == "prod":
        return of_total * operands[: comm.rank].prod(0) * operands[comm.rank + 1 :].prod(0)
    # Ties share the gradient, as in torch.amax.
    winners = operands == (operands.amax(0) if op == "max" else operands.amin(0))
    return of_total * winners[comm.rank] / winners.sum(0)


def _define_gradient(operator: Any, backward: Callable[..., Tensor]) -> None:
    """`backward` gets the context, the result's gradient, and the arguments after the tensor."""

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.shape, ctx.options = inputs[0].shape, inputs[1:]
        if operator in (all_reduce, reduce, reduce_scatter) and inputs[1] not in _LINEAR:
            ctx.save_for_backward(inputs[0])

    def differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        found = backward(ctx, gradient, *ctx.options)
        return found.reshape(ctx.shape), *(None for _ in ctx.options)

    operator.register_autograd(differentiate, setup_context=remember)


all_reduce.register_fake(lambda tensor, op="sum", group="": _same(tensor))
reduce.register_fake(lambda tensor, op="sum", root=0, group="": _same(tensor))
reduce_scatter.register_fake(lambda tensor, op="sum", group="": _one_block(tensor, group))
broadcast.register_fake(lambda tensor, root=0, group="": _same(tensor))
all_gather.register_fake(lambda tensor, group="": _all_blocks(tensor, group))
gather.register_fake(lambda tensor, root=0, group="": _all_blocks(tensor, group))
scatter.register_fake(lambda tensor, root=0, group="": _one_block(tensor, group))
all_to_all.register_fake(lambda tensor, group="": _same(tensor))

_define_gradient(
    all_reduce,
    lambda ctx, grad, op, group: _through_reduction(ctx, op, group, all_reduce(grad, "sum", group)),
)
_define_gradient(
    reduce,
    lambda ctx, grad, op, root, group: _through_reduction(
        ctx, op, group, broadcast(grad, root, group)
    ),
)
_define_gradient(
    reduce_scatter,
    lambda ctx, grad, op, group: _through_reduction(ctx, op, group, all_gather(grad, group)),
)
_define_gradient(broadcast, lambda ctx, grad, root, group: reduce(grad, "sum", root, group))
_define_gradient(all_gather, lambda ctx, grad, group: reduce_scatter(grad, "sum", group))
_define_gradient(gather, lambda ctx, grad, root, group: scatter(grad, root, group))
_define_gradient(scatter, lambda ctx, grad, root, group: gather(grad, root, group))
_define_gradient(all_to_all, lambda ctx, grad, group: all_to_all(grad, group))
