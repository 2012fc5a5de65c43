"""State dictionaries as JSON plus a list of tensors. Unlike unpickling, decoding runs no code."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from libddp import UnsupportedError

from . import _internals
from ._device import CPU, cuda_device
from ._inventory import dense_strides, dtype_name, dtype_named, require_sendable

_SEQUENCES: dict[str, Callable[[Any], Any]] = {"list": list, "tuple": tuple, "set": set}
# Subclasses come before dict, so that they keep their type.
_MAPPINGS: dict[str, type[Any]] = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}


def encode(value: Any, path: str, tensors: list[Tensor]) -> Any:
    """Appends the tensors in `value` to `tensors`. `path` names the value in errors."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        if value.is_sparse:
            parts = encode(_internals.sparse_parts(value), path, tensors)
            return ["sparse", parts, list(value.shape), value.is_coalesced()]
        require_sendable(path, value)
        tensors.append(value.detach())
        return ["tensor", len(tensors) - 1]
    if isinstance(value, torch.dtype):
        return ["dtype", dtype_name(value)]
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    for kind, mapping in _MAPPINGS.items():
        if isinstance(value, mapping):
            return [kind] + [
                [encode(key, path, tensors), encode(item, f"{path}[{key!r}]", tensors)]
                for key, item in value.items()
            ]
    if type(value) in _SEQUENCES.values():
        items = [encode(item, f"{path}[{index}]", tensors) for index, item in enumerate(value)]
        return [type(value).__name__, *items]
    if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
        return encode(value.item(), path, tensors)
    raise UnsupportedError(
        f"{path} is a {type(value).__name__}, which libddp does not send. State may hold tensors, "
        "numbers, strings, bytes and None, in dicts, lists, tuples and sets."
    )


def decode(encoded: Any, tensors: Sequence[Tensor]) -> Any:
    if not isinstance(encoded, list):
        return encoded
    kind, *fields = encoded
    if kind == "tensor":
        return tensors[fields[0]]
    if kind == "sparse":
        indices, values = decode(fields[0], tensors)
        return torch.sparse_coo_tensor(
            indices, values, fields[1], is_coalesced=fields[2], check_invariants=True
        )
    if kind == "dtype":
        return dtype_named(fields[0])
    if kind == "bytes":
        return bytes.fromhex(fields[0])
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({decode(k, tensors): decode(item, tensors) for k, item in fields})
    return _SEQUENCES[kind](decode(item, tensors) for item in fields)


def layouts(tensors: Sequence[Tensor]) -> list[Any]:
    return [[list(t.shape), dense_strides(t), dtype_name(t.dtype), t.is_cuda] for t in tensors]


def allocate(described: Sequence[Any], gpu: torch.device | None) -> list[Tensor]:
    return [
        torch.empty_strided(
            shape, strides, dtype=dtype_named(dtype), device=cuda_device(gpu) if is_cuda else CPU
        )
        for shape, strides, dtype, is_cuda in described
    ]
