"""Small messages between all ranks, for the adapters."""

import json
from typing import Any

from libddp._ext import Communicator

_RECORD_BYTES = 128
_LENGTH_BYTES = 8
_encode = json.JSONEncoder(separators=(",", ":")).encode  # json.dumps would build one each time


def exchange(comm: Communicator, label: str, message: object) -> list[Any]:
    """Gives every rank each rank's message. It travels as JSON, so tuples arrive as lists."""
    text = _encode(message).encode()
    if comm.size == 1:
        return [json.loads(text)]
    framed = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    records = _gather_bytes(comm, label, framed[:_RECORD_BYTES], _RECORD_BYTES)
    ends = [_LENGTH_BYTES + int.from_bytes(record[:_LENGTH_BYTES], "little") for record in records]
    if max(ends) > _RECORD_BYTES:
        rests = _gather_bytes(comm, label, framed[_RECORD_BYTES:], max(ends) - _RECORD_BYTES)
        records = [record + rest for record, rest in zip(records, rests, strict=True)]
    return [
        json.loads(record[_LENGTH_BYTES:end].decode())
        for record, end in zip(records, ends, strict=True)
    ]


def _gather_bytes(comm: Communicator, label: str, data: bytes, width: int) -> list[bytearray]:
    gathered = bytearray(width * comm.size)
    comm.allgather(data.ljust(width, b"\0"), gathered, label=label)
    return [gathered[start : start + width] for start in range(0, len(gathered), width)]
