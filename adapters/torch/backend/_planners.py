"""Each of torch's operations as calls of libddp.

Each function takes a Plan and the arguments of the process group's method of that name, and
returns the tensors that its Work gives as the result.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from libddp import ArgumentError

from . import _sparse
from ._plan import Plan, export, label_of, label_of_all, overlap
from ._reduction import reduction_of

Tensors = list[Tensor]
Item = TypeVar("Item")


def _only(items: Sequence[Item]) -> Item:
    if len(items) != 1:
        raise ArgumentError(
            f"The call has a list of {len(items)} where it takes a list of one. Use its coalesced "
            "form for several tensors."
        )
    return items[0]


def _check_one_per_rank(plan: Plan, tensors: Tensors, like: Tensor | None = None) -> None:
    if len(tensors) != plan.comm.size:
        raise ArgumentError(
            f"The list has {len(tensors)} tensors. Pass one for each of the {plan.comm.size} ranks."
        )
    own = tensors[plan.comm.rank]
    if like is not None and (own.numel() != like.numel() or own.dtype != like.dtype):
        raise ArgumentError(
            f"The tensor is {label_of(like)}, but entry {plan.comm.rank} of the list is "
            f"{label_of(own)}. Give both one shape and dtype."
        )


def _check_whole(plan: Plan, whole: Tensor, part: Tensor) -> None:
    if whole.numel() != plan.comm.size * part.numel() or whole.dtype != part.dtype:
        raise ArgumentError(
            f"One tensor is {label_of(whole)} and the other {label_of(part)}. Give the first "
            f"{plan.comm.size} times the elements of the second, and both one dtype."
        )


# libddp works in place if a rank's own tensor is its block of the others, and refuses any other
# overlap. Gloo copies, so programs may rely on any.


def _clashes_with_whole(plan: Plan, part: Tensor, whole: Tensor) -> bool:
    return overlap(part, whole) and (
        part.data_ptr() != whole.data_ptr() + plan.comm.rank * part.nbytes
    )


def _clashes_with_list(plan: Plan, part: Tensor, blocks: Tensors) -> bool:
    rank = plan.comm.rank
    return any(
        overlap(part, block) and (index != rank or part.data_ptr() != block.data_ptr())
        for index, block in enumerate(blocks)
    )


def _collect_in_list(plan: Plan, outputs: Tensors, tensor: Tensor) -> tuple[Any, list[Any]]:
    _check_one_per_rank(plan, outputs, tensor)
    own, blocks = plan.readable(tensor), [plan.writable(output) for output in outputs]
    if _clashes_with_list(plan, own, blocks):
        own = own.detach().clone()
    return export(own), [export(block) for block in blocks]


def _collect_in_whole(plan: Plan, output: Tensor, tensor: Tensor) -> tuple[Any, Any]:
    _check_whole(plan, output, tensor)
    own, whole = plan.readable(tensor), plan.writable(output)
    if _clashes_with_whole(plan, own, whole):
        own = own.detach().clone()
    return export(own), export(whole)


def _deal_from_list(plan: Plan, own: Tensor, blocks: Tensors) -> tuple[list[Any], Any]:
    if _clashes_with_list(plan, own, blocks):
        own = plan.stand_in(own)
    return [export(block) for block in blocks], export(own)


def _coalesce(
    plan: Plan, each: Callable[..., object], outputs: Sequence[Any], inputs: Tensors, opts: Any
) -> None:
    if len(outputs) != len(inputs):
        raise ArgumentError(
            f"There are {len(inputs)} inputs and {len(outputs)} outputs. Pass one output for each."
        )
    for output, tensor in zip(outputs, inputs, strict=True):
        each(plan, output, tensor, opts)
    _label_as_one(plan, inputs)


def _label_as_one(plan: Plan, tensors: Tensors) -> None:
    """An error shows only the label of a group's first call."""
    if len(plan.calls) > 1:
        plan.calls[0] = (*plan.calls[0][:3], label_of_all(tensors))


def allreduce(plan: Plan, tensors: Tensors, opts: Any) -> Tensors:
    tensor = _only(tensors)
    if tensor.is_sparse:
        return _sparse.reduce(plan, tensor, opts.reduceOp, keep=True)
    reduction = reduction_of(opts.reduceOp, tensor.dtype)
    if reduction.is_direct:
        plan.add("allreduce", label_of(tensor), export(plan.updatable(tensor)), reduction.op)
    else:
        own, total = plan.operand(tensor, reduction), plan.total(tensor, reduction)
        plan.add("allreduce", label_of(tensor), export(own), reduction.op, out=export(total))
    return tensors


def allreduce_coalesced(plan: Plan, tensors: Tensors, opts: Any) -> Tensors:
    for tensor in tensors:
        allreduce(plan, [tensor], opts)
    _label_as_one(plan, tensors)
    return tensors


def reduce(plan: Plan, tensors: Tensors, opts: Any) -> Tensors:
    tensor, root = _only(tensors), opts.rootRank
    is_root = plan.comm.rank == root
    if tensor.is_sparse:
        return _sparse.reduce(plan, tensor, opts.reduceOp, keep=is_root)
    reduction = reduction_of(opts.reduceOp, tensor.dtype)
    own = export(plan.operand(tensor, reduction))
    total = export(plan.total(tensor, reduction)) if is_root else None
    plan.add("reduce", label_of(tensor), own, reduction.op, root, out=total)
    return tensors


def broadcast(plan: Plan, tensors: Tensors, opts: Any) -> Tensors:
    tensor, root = _only(tensors), opts.rootRank
    if tensor.is_sparse:
        return _sparse.broadcast(plan, tensor, root)
    plain = plan.readable(tensor) if plan.comm.rank == root else plan.writable(tensor)
    plan.add("broadcast", label_of(tensor), export(plain), root)
    return tensors


def allgather(plan: Plan, outputs: list[Tensors], tensors: Tensors, opts: Any) -> Tensors:
    blocks, tensor = _only(outputs), _only(tensors)
    if tensor.is_sparse:
        _check_one_per_rank(plan, blocks, tensor)
        return _sparse.allgather(plan, blocks, tensor)
    buffers = _collect_in_list(plan, blocks, tensor)
    plan.add("allgatherv", label_of_all(blocks), *buffers)
    return blocks


def allgather_coalesced(plan: Plan, outputs: list[Tensors], tensors: Tensors, opts: Any) -> Tensors:
    """outputs[r][i] gets tensor i of rank r."""
    if len(outputs) != plan.comm.size or any(len(row) != len(tensors) for row in outputs):
        raise ArgumentError(
            f"Pass a list of {len(tensors)} outputs for each of the {plan.comm.size} ranks."
        )
    for index, tensor in enumerate(tensors):
        allgather(plan, [[row[index] for row in outputs]], [tensor], opts)
    _label_as_one(plan, tensors)
    return [output for row in outputs for output in row]


def all_gather_single(plan: Plan, output: Tensor, tensor: Tensor, opts: Any) -> Tensors:
    plan.add("allgather", label_of(tensor), *_collect_in_whole(plan, output, tensor))
    return [output]


def all_gather_single_coalesced(
    plan: Plan, outputs: Tensors, tensors: Tensors, opts: Any
) -> Tensors:
    _coalesce(plan, all_gather_single, outputs, tensors, opts)
    return outputs


def gather(plan: Plan, outputs: list[Tensors], tensors: Tensors, opts: Any) -> Tensors:
    tensor, root = _only(tensors), opts.rootRank
    if plan.comm.rank != root:
        plan.add("gatherv", label_of(tensor), export(plan.readable(tensor)), None, None, root)
        return []
    blocks = _only(outputs)
    plan.add("gatherv", label_of(tensor), *_collect_in_list(plan, blocks, tensor), None, root)
    return blocks


def gather_single(plan: Plan, output: Tensor, tensor: Tensor, opts: Any) -> Tensors:
    root = opts.rootRank
    if plan.comm.rank == root:
        plan.add("gather", label_of(tensor), *_collect_in_whole(plan, output, tensor), root)
    else:
        plan.add("gather", label_of(tensor), export(plan.readable(tensor)), None, root)
    return [output]


def scatter(plan: Plan, outputs: Tensors, tensors: list[Tensors], opts: Any) -> Tensors:
    output, root = _only(outputs), opts.rootRank
    if plan.comm.rank == root:
        _check_one_per_rank(plan, _only(tensors), output)
        blocks = [plan.readable(tensor) for tensor in tensors[0]]
        buffers: tuple[Any, Any] = _deal_from_list(plan, plan.writable(output), blocks)
    else:
        buffers = None, export(plan.writable(output))
    plan.add("scatterv", label_of(output), *buffers, None, root)
    return outputs


def reduce_scatter(plan: Plan, outputs: Tensors, tensors: list[Tensors], opts: Any) -> Tensors:
    output, inputs = _only(outputs), _only(tensors)
    _check_one_per_rank(plan, inputs, output)
    reduction = reduction_of(opts.reduceOp, output.dtype)
    blocks = [plan.operand(tensor, reduction) for tensor in inputs]
    buffers = _deal_from_list(plan, plan.total(output, reduction), blocks)
    plan.add("reduce_scatterv", label_of_all(inputs), *buffers, None, reduction.op)
    return outputs


def reduce_scatter_single(plan: Plan, output: Tensor, tensor: Tensor, opts: Any) -> Tensors:
    _check_whole(plan, tensor, output)
    reduction = reduction_of(opts.reduceOp, output.dtype)
    whole, own = plan.operand(tensor, reduction), plan.total(output, reduction)
    if _clashes_with_whole(plan, own, whole):
        own = plan.stand_in(own)
    plan.add("reduce_scatter", label_of(tensor), export(whole), export(own), reduction.op)
    return [output]


def reduce_scatter_single_coalesced(
    plan: Plan, outputs: Tensors, tensors: Tensors, opts: Any
) -> Tensors:
    _coalesce(plan, reduce_scatter_single, outputs, tensors, opts)
    return outputs


def _counts_of(plan: Plan, tensor: Tensor, splits: Sequence[int]) -> list[int]:
    size, rows = plan.comm.size, len(tensor) if tensor.dim() else 1
    splits = splits or [rows // size] * size
    if len(splits) != size or sum(splits) != rows or min(splits) < 0:
        raise ArgumentError(
            f"The split sizes {list(splits)} do not divide a tensor of shape {list(tensor.shape)} "
            f"among {size} ranks. Pass one for each rank, adding up to its first dimension."
        )
    row = math.prod(tensor.shape[1:])
    return [split * row for split in splits]


def all_to_all_single(
    plan: Plan,
    output: Tensor,
    tensor: Tensor,
    output_splits: Sequence[int],
    input_splits: Sequence[int],
    opts: Any,
) -> Tensors:
    # A rank cannot tell from its own even splits that the others' are even, nor know their shapes.
    counts = _counts_of(plan, tensor, input_splits), _counts_of(plan, output, output_splits)
    source, target = plan.readable(tensor), plan.writable(output)
    if overlap(source, target):
        source = source.detach().clone()
    plan.add("alltoallv", _dtype_label(tensor), export(source), export(target), *counts)
    return [output]


def alltoall(plan: Plan, outputs: Tensors, tensors: Tensors, opts: Any) -> Tensors:
    _check_one_per_rank(plan, outputs)
    _check_one_per_rank(plan, tensors)
    sources = [plan.readable(tensor) for tensor in tensors]
    targets = [plan.writable(output) for output in outputs]
    written = {target.data_ptr() for target in targets}
    sources = [s.detach().clone() if s.data_ptr() in written else s for s in sources]
    plan.add(
        "alltoallv", _dtype_label(tensors[0]), [*map(export, sources)], [*map(export, targets)]
    )
    return outputs


def _dtype_label(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def barrier(plan: Plan, opts: Any) -> Tensors:
    plan.add("barrier", None)
    return []


def barrier_on_gpu(plan: Plan, gpu: torch.device, opts: Any) -> Tensors:
    plan.gpu = gpu
    return barrier(plan, opts)


def send(plan: Plan, tensors: Tensors, dest: int, tag: int) -> Tensors:
    tensor = _only(tensors)
    plan.add("send", label_of(tensor), export(plan.readable(tensor)), dest, tag)
    return tensors


def recv(plan: Plan, tensors: Tensors, source: int | None, tag: int) -> Tensors:
    tensor = _only(tensors)
    plan.add("recv", label_of(tensor), export(plan.writable(tensor)), source, tag)
    return tensors
