"""Trees of arrays as they travel between stages, which is through the host's memory."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from libddp import UnsupportedError
from libddp.pipeline._channel import Block, Parcel

_ALIGNMENT = 64  # at which XLA's CPU backend uses an array without a copy


class HostAllocator:
    has_device = False

    def stream(self) -> None:
        return None

    def allocate(self, nbytes: int, is_on_device: bool = False) -> Any:
        padded = np.empty(nbytes + _ALIGNMENT, np.uint8)
        start = -padded.__array_interface__["data"][0] % _ALIGNMENT
        return padded[start : start + nbytes]

    def lend(self, array: Any) -> Any:
        return array

    def wrap(self, memory: memoryview) -> Any:
        return np.frombuffer(memory, np.uint8)


def pack(tree: Any) -> Parcel:
    blocks: list[Block] = []

    def describe(node: Any) -> Any:
        if node is None:
            return None
        if type(node) is dict and all(isinstance(key, str) for key in node):
            return {key: describe(item) for key, item in node.items()}
        if type(node) in (tuple, list):
            return [type(node).__name__, *map(describe, node)]
        if not hasattr(node, "dtype"):
            raise UnsupportedError(
                f"A {type(node).__name__} cannot pass between stages. Use arrays in plain tuples, "
                "lists and dicts with string keys."
            )
        array = np.asarray(node, order="C")
        blocks.append(Block(array.reshape(-1).view(np.uint8), array.nbytes))
        return ["array", array.dtype.name, array.shape]

    return Parcel(describe(tree), blocks)


def unpack(parcel: Parcel) -> Any:
    return _rebuild(parcel.description, iter(parcel.blocks))


def _rebuild(node: Any, blocks: Iterator[Block]) -> Any:
    if node is None:
        return None
    if isinstance(node, dict):
        return {key: _rebuild(item, blocks) for key, item in node.items()}
    kind, *fields = node
    if kind == "array":
        block = next(blocks)
        return block.array[: block.nbytes].view(jnp.dtype(fields[0])).reshape(fields[1])
    items: Sequence[Any] = [_rebuild(item, blocks) for item in fields]
    return tuple(items) if kind == "tuple" else items
