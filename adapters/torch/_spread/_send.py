"""Gives all ranks one rank's optimizer state."""

from typing import Any

from torch import Tensor

from libddp import Communicator

from .. import _codec
from .._wire import broadcast_tensors, exchange

_LABEL = "libddp.torch optimizer state"


def send(comm: Communicator, value: Any, root: int) -> Any:
    """Collective. Every rank gets a copy of the root's value, with its tensors on the CPU."""
    tensors: list[Tensor] = []
    offer = None
    if comm.rank == root:
        encoded = _codec.encode(value, "The optimizer's state", tensors)
        tensors = [tensor.to("cpu", copy=True) for tensor in tensors]
        offer = [encoded, _codec.layouts(tensors)]
    encoded, layouts = exchange(comm, _LABEL, offer)[root]
    if comm.rank != root:
        tensors = _codec.allocate(layouts, None)
    broadcast_tensors(comm, _LABEL, tensors, root)
    return _codec.decode(encoded, tensors)
