"""Collectives on sparse COO tensors, all of which gather the ranks' entries.

Nothing can be submitted before the numbers of entries are known, so each first waits for all ranks.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from libddp import ArgumentError

from ._internals import premultiplier, sparse_parts
from ._plan import Plan, export, label_of


def _build(like: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    return torch.sparse_coo_tensor(indices.T, values, like.shape, check_invariants=True).coalesce()


def _assign(tensor: Tensor, result: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(result)


def _gather(
    plan: Plan, own: Tensor, finish: Callable[[Tensor, Tensor, list[int]], None], sends: bool = True
) -> None:
    """`finish` gets all entries' indices, one row each, their values, and each rank's number."""
    plan.note_device(own)
    indices, values = sparse_parts(own.detach().coalesce())
    count = len(values) if sends else 0
    label = f"sparse {label_of(own)} with {own.sparse_dim()} sparse dimensions"
    numbers = torch.empty(plan.comm.size, dtype=torch.int64, device="cpu")
    own_number = export(torch.tensor([count], device="cpu"))
    plan.comm.allgather(own_number, export(numbers), label=label, timeout=plan.timeout)
    counts: list[int] = numbers.tolist()

    def gather_rows(rows: Tensor) -> Tensor:
        gathered = rows.new_empty((sum(counts), *rows.shape[1:]))
        sizes = [number * math.prod(rows.shape[1:]) for number in counts]
        plan.add("allgatherv", label, export(plan.readable(rows[:count])), export(gathered), sizes)
        return gathered

    all_indices, all_values = gather_rows(indices.T), gather_rows(values)
    plan.finishers.append(lambda: finish(all_indices, all_values, counts))


def reduce(plan: Plan, tensor: Tensor, op: ReduceOp, keep: bool) -> list[Tensor]:
    name, size = op.op.name, plan.comm.size
    scales = tensor.is_floating_point() or tensor.is_complex()
    if name != "SUM" and not (scales and name in ("AVG", "PREMUL_SUM")):
        raise ArgumentError(
            f"ReduceOp.{name} is not defined for a sparse tensor of {tensor.dtype}. Use SUM, or "
            "pass tensor.to_dense()."
        )

    def finish(indices: Tensor, values: Tensor, counts: list[int]) -> None:
        if keep:
            total = _build(tensor, indices, values)
            _assign(tensor, total / size if name == "AVG" else total)

    _gather(plan, tensor.detach() * premultiplier(op) if name == "PREMUL_SUM" else tensor, finish)
    return [tensor]


def broadcast(plan: Plan, tensor: Tensor, root: int) -> list[Tensor]:
    if not 0 <= root < plan.comm.size:
        raise ArgumentError(f"The source is {root}. Pass a rank from 0 to {plan.comm.size - 1}.")

    def finish(indices: Tensor, values: Tensor, counts: list[int]) -> None:
        _assign(tensor, _build(tensor, indices, values))

    _gather(plan, tensor, finish, sends=plan.comm.rank == root)
    return [tensor]


def allgather(plan: Plan, outputs: list[Tensor], tensor: Tensor) -> list[Tensor]:
    if not all(output.is_sparse and output.shape == tensor.shape for output in outputs):
        raise ArgumentError(
            f"The tensor is sparse, so pass a list of sparse ones of shape {list(tensor.shape)}."
        )

    def finish(indices: Tensor, values: Tensor, counts: list[int]) -> None:
        for output, *parts in zip(
            outputs, torch.split(indices, counts), torch.split(values, counts), strict=True
        ):
            _assign(output, _build(tensor, *parts))

    _gather(plan, tensor, finish)
    return outputs
