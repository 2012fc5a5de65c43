"""Small JSON values between ranks, with no framework."""

import array
import json
from typing import Any

from libddp import Communicator


def gather_json(comm: Communicator, label: str, message: object) -> list[Any]:
    """Gives every rank each rank's message."""
    return [json.loads(part) for part in gather_bytes(comm, label, json.dumps(message).encode())]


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
