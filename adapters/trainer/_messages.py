"""Messages between ranks, with no framework."""

import array

from libddp import Communicator
from libddp._exchange import exchange as gather_json

__all__ = ["gather_bytes", "gather_json", "largest"]


def gather_bytes(comm: Communicator, label: str, data: bytes) -> list[bytearray]:
    sizes = array.array("q", [0] * comm.size)
    comm.allgather(array.array("q", [len(data)]), sizes, label=label)
    parts = [bytearray(size) for size in sizes]
    comm.allgatherv(data, parts, label=label)
    return parts


def largest(comm: Communicator, label: str, value: int) -> int:
    values = array.array("q", [value])
    comm.allreduce(values, "max", label=label)
    return values[0]
