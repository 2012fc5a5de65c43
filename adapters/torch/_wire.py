"""Small messages and lists of tensors, over a communicator's collectives."""

import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from libddp import Communicator
from libddp._exchange import exchange as exchange

from . import _internals
from ._device import CPU, cuda_device, stream_of
from ._inventory import dense_strides

_PACKED_TENSOR_BYTES = 64 << 10
_PACKED_MESSAGE_BYTES = 1 << 20


def gather_tensor(comm: Communicator, label: str, tensor: Tensor) -> Tensor:
    """Stacks the ranks' tensors, which have one shape."""
    gathered = tensor.new_empty((comm.size, *tensor.shape))
    if tensor.numel():
        own, everyone = capsule_of(as_bytes(tensor.contiguous())), capsule_of(as_bytes(gathered))
        comm.allgather(own, everyone, label=label, stream=stream_of(tensor.device))
    return gathered


def broadcast_tensors(comm: Communicator, label: str, tensors: Sequence[Tensor], root: int) -> None:
    """Overwrites dense tensors with the root's, small ones many at a time.

    No version counter moves, so a graph that saved one of them can still run backward.
    """
    if comm.size == 1:
        return
    for group in _messages(tensors):
        if len(group) == 1 and _is_plain(group[0]):
            _broadcast(comm, label, group[0], root)
            continue
        if group[0].is_cuda:
            _broadcast_on_gpu(comm, label, group, root)
            continue
        packed = torch.empty(sum(t.nbytes for t in group), dtype=torch.uint8, device="cpu")
        if comm.rank == root:
            _pack(group, packed.data_ptr())
        comm.broadcast(packed, root, label=label)
        if comm.rank != root:
            _unpack(group, packed.data_ptr())


def _broadcast(comm: Communicator, label: str, plain: Tensor, root: int) -> None:
    comm.broadcast(capsule_of(as_bytes(plain)), root, label=label, stream=stream_of(plain.device))


def _broadcast_on_gpu(comm: Communicator, label: str, group: list[Tensor], root: int) -> None:
    if comm.rank == root:
        with torch.no_grad():
            packed = _internals.flatten(group).resolve_conj().resolve_neg()
        _broadcast(comm, label, packed, root)
        return
    packed = group[0].new_empty(sum(tensor.numel() for tensor in group))
    _broadcast(comm, label, packed, root)
    targets, sources = [], []
    for tensor, values in zip(group, _internals.unflatten(packed, group), strict=True):
        if _is_plain(tensor) and not tensor.is_inference():
            targets.append(tensor.data)
            sources.append(values)
        else:
            _overwrite(tensor, values)
    if targets:
        _internals.copy_all(targets, sources)


def message_sizes(tensors: Sequence[Tensor]) -> list[tuple[int, bool]]:
    """The bytes of each broadcast that broadcast_tensors makes, and whether it is on a GPU."""
    return [(sum(t.nbytes for t in group), group[0].is_cuda) for group in _messages(tensors)]


def discard_broadcasts(
    comm: Communicator,
    label: str,
    sizes: Sequence[tuple[int, bool]],
    root: int,
    gpu: torch.device | None,
) -> None:
    """Stands in for broadcast_tensors on a rank that has no use for the values."""
    for size, is_cuda in sizes:
        device = cuda_device(gpu) if is_cuda else CPU
        _broadcast(comm, label, torch.empty(size, dtype=torch.uint8, device=device), root)


def _messages(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """On a GPU, one kernel packs only tensors of one dtype."""
    groups: dict[torch.dtype | None, list[Tensor]] = {}
    filled: dict[torch.dtype | None, int] = {}
    for tensor in tensors:
        size = tensor.nbytes
        if size > _PACKED_TENSOR_BYTES:
            yield [tensor]
        elif size:
            kind = tensor.dtype if tensor.is_cuda else None
            groups.setdefault(kind, []).append(tensor)
            filled[kind] = filled.get(kind, 0) + size
            if filled[kind] >= _PACKED_MESSAGE_BYTES:
                del filled[kind]
                yield groups.pop(kind)
    yield from groups.values()


def capsule_of(tensor: Tensor) -> Any:
    """The form in which the library takes a tensor at the least cost."""
    return torch.to_dlpack(tensor)  # type: ignore[attr-defined]


def stored_capsule(tensor: Tensor) -> Any:
    """Has the bytes of stored_bytes, for which a plain tensor needs no view."""
    return capsule_of(tensor if _is_plain(tensor) else stored_bytes(tensor))


def stored_bytes(tensor: Tensor) -> Tensor:
    """Equal for equal tensors with equal strides. A copy only if the tensor has gaps."""
    is_dense = tensor.is_contiguous() or dense_strides(tensor) == tensor.stride()
    if is_dense and not tensor.is_conj() and not tensor.is_neg():
        return as_bytes(tensor)
    return as_bytes(_plain_like(tensor).copy_(tensor.data))


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def as_bytes(tensor: Tensor) -> Tensor:
    """The memory of a tensor whose elements fill it."""
    return tensor.data.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


# A model may have hundreds of tiny buffers, and memmove costs a fraction of a torch operation.


def _pack(group: Sequence[Tensor], address: int) -> None:
    for tensor in group:
        plain = tensor if _is_plain(tensor) else _plain_like(tensor).copy_(tensor.data)
        ctypes.memmove(address, plain.data_ptr(), tensor.nbytes)
        address += tensor.nbytes


def _unpack(group: Sequence[Tensor], address: int) -> None:
    for tensor in group:
        plain = tensor if _is_plain(tensor) else _plain_like(tensor)
        ctypes.memmove(plain.data_ptr(), address, tensor.nbytes)
        address += tensor.nbytes
        if plain is not tensor:
            _overwrite(tensor, plain)


def _overwrite(tensor: Tensor, values: Tensor) -> None:
    # An expanded dimension has one element in memory, and copy_ refuses to write it often.
    stored = tuple(slice(None if stride else 1) for stride in tensor.stride())
    with torch.inference_mode(tensor.is_inference()):
        tensor.data[stored].copy_(values[stored])


def _plain_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
