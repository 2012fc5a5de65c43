"""The calls that one torch operation becomes, and the copies that its tensors need."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from libddp import ArgumentError, Communicator, UnsupportedError

from ._reduction import Reduction

# A method of the communicator, its arguments, its `out` keyword if it has one, and its label.
Call = tuple[str, tuple[Any, ...], Any, str | None]

# Tensor.__dlpack__ is written in Python, and costs more than a small collective.
export: Callable[[Tensor], Any] = torch.to_dlpack  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=4096)
def _describe(shape: torch.Size, dtype: torch.dtype) -> str:
    # Programs freely pair a scalar with a tensor of one element, or any two empty tensors.
    dims = list(shape) if shape.numel() > 1 else [shape.numel()]
    return f"{str(dtype).removeprefix('torch.')} {dims}"


def label_of(tensor: Tensor) -> str:
    """libddp compares labels between the ranks, and shows both if they differ."""
    return _describe(tensor.shape, tensor.dtype)


def label_of_all(tensors: Sequence[Tensor]) -> str:
    labels = [label_of(tensor) for tensor in tensors]
    return f"{len(labels)} x {labels[0]}" if len(set(labels)) == 1 else ", ".join(labels)


def _plain_like(tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided:
        raise ArgumentError(
            f"This call cannot take a {tensor.layout} tensor. Pass tensor.to_dense(); only "
            "all_reduce, reduce, broadcast and all_gather take sparse ones, in the COO layout."
        )
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def _store(tensor: Tensor, values: Tensor) -> None:
    """Leaves the version counter alone, as a write from C does."""
    target = tensor.data if type(tensor) in (Tensor, nn.Parameter) else tensor.detach()
    if 0 in target.stride():
        # An expanded dimension has one element in memory, and copy_ refuses to write it often.
        stored = tuple(slice(None if stride else 1) for stride in target.stride())
        target, values = target[stored], values[stored]
    if tensor.is_inference() or values.is_inference():
        with torch.inference_mode():
            target.copy_(values)
    else:
        target.copy_(values)


def _flat(plain: Tensor) -> Tensor:
    """A contiguous tensor of one element or none may have any stride, which view() would keep."""
    return plain.detach().as_strided((plain.numel(),), (1,))


def overlap(one: Tensor, other: Tensor) -> bool:
    """For plain tensors."""
    distance = one.data_ptr() - other.data_ptr()
    return -one.nbytes < distance < other.nbytes


class Plan:
    """A plain tensor is one that libddp can use where it lies. Any other goes through a copy."""

    __slots__ = ("calls", "comm", "finishers", "gpu", "timeout")

    def __init__(self, comm: Communicator, timeout: float | None) -> None:
        self.comm = comm
        self.timeout = timeout
        self.gpu: torch.device | None = None
        self.calls: list[Call] = []
        self.finishers: list[Callable[[], object]] = []  # run after success, the last one first

    def add(self, method: str, label: str | None, *arguments: Any, out: Any = None) -> None:
        self.calls.append((method, arguments, out, label))

    def finish(self) -> None:
        while self.finishers:
            self.finishers.pop()()

    def note_device(self, tensor: Tensor) -> None:
        """libddp refuses a call whose tensors lie on several."""
        if tensor.is_cuda:
            self.gpu = tensor.device
        elif not tensor.is_cpu:
            raise UnsupportedError(
                f'The "ddp" backend takes CPU and CUDA tensors, and this one is on '
                f'{tensor.device}. Move it, or give it its own backend, as in "cpu:ddp,xpu:xccl".'
            )

    def is_plain(self, tensor: Tensor) -> bool:
        if not tensor.is_cpu:
            self.note_device(tensor)
        return (
            (type(tensor) is Tensor or type(tensor) is nn.Parameter)
            and tensor.layout is torch.strided
            and tensor.is_contiguous()
            and not tensor.is_neg()
            and not tensor.is_conj()
        )

    def readable(self, tensor: Tensor) -> Tensor:
        return tensor if self.is_plain(tensor) else _plain_like(tensor).copy_(tensor.detach())

    def writable(self, tensor: Tensor) -> Tensor:
        return tensor if self.is_plain(tensor) else self.stand_in(tensor)

    def updatable(self, tensor: Tensor) -> Tensor:
        return tensor if self.is_plain(tensor) else self.stand_in(tensor).copy_(tensor.detach())

    def stand_in(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """New memory, which is copied to `tensor` afterwards."""
        plain = _plain_like(tensor) if dtype is None else torch.empty_like(tensor, dtype=dtype)
        self.finishers.append(functools.partial(_store, tensor, plain))
        return plain

    def operand(self, tensor: Tensor, reduction: Reduction) -> Tensor:
        """This rank's part in a reduction, as libddp takes it."""
        plain = self.readable(tensor)
        if reduction.is_direct:
            return plain
        plain = plain.detach()
        if reduction.wide is not None:
            plain = plain.to(reduction.wide)
        if reduction.factor is not None:
            plain = torch.mul(_flat(plain), reduction.factor).to(plain.dtype)
        return plain if reduction.view is None else _flat(plain).view(reduction.view)

    def total(self, tensor: Tensor, reduction: Reduction) -> Tensor:
        """Where libddp puts the result of a reduction."""
        plain = self.writable(tensor)
        if reduction.wide is not None:
            return self.stand_in(plain, reduction.wide)
        return plain if reduction.view is None else _flat(plain).view(reduction.view)
