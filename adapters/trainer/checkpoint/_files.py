"""A value as a safetensors file: its arrays are the tensors, and the rest is JSON in the header."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from ._arrays import DTYPES, Stored, kind_of, to_stored
from ._errors import CheckpointError

_STRUCTURE_KEY = "libddp"
_LONGEST_STRUCTURE = 40_000_000  # safetensors reads no header above 100 MB, and quotes are escaped


class Encoded(NamedTuple):
    structure: Any
    arrays: Mapping[str, Any]


class Saved(NamedTuple):
    structure: Any
    """None in a file that libddp did not write."""
    arrays: Mapping[str, Stored]


def write_file(encoded: Encoded, path: Path) -> None:
    path.touch()
    usual_mode = path.stat().st_mode
    with _described(encoded) as (specs, metadata):
        safetensors.serialize_file(specs, path, metadata)
    with suppress(OSError):  # some file systems have no modes
        path.chmod(usual_mode)  # safetensors leaves a file that only its owner can read


def to_bytes(encoded: Encoded) -> bytes:
    with _described(encoded) as (specs, metadata):
        return bytes(safetensors.serialize(specs, metadata))


@contextmanager
def _described(encoded: Encoded) -> Iterator[tuple[dict[str, Any], dict[str, str]]]:
    """The specs point into memory that lives until the block ends."""
    metadata = {_STRUCTURE_KEY: json.dumps(encoded.structure, separators=(",", ":"))}
    if len(metadata[_STRUCTURE_KEY]) > _LONGEST_STRUCTURE:
        raise CheckpointError("The state has over 40 MB of lists and text. Keep them in arrays.")
    if any(kind_of(array) == "torch" for array in encoded.arrays.values()):
        metadata["format"] = "pt"  # transformers asks for it
    stored = {name: to_stored(array) for name, array in encoded.arrays.items()}
    somewhere = np.empty(1)  # an empty array may have a null address
    specs = {
        name: safetensors.TensorSpec(
            dtype=dtype,
            shape=shape,
            data_ptr=(data if data.size else somewhere).ctypes.data,
            data_len=data.size,
        )
        for name, (dtype, shape, data) in stored.items()
    }
    yield specs, metadata


def from_bytes(data: bytes, source: object) -> Saved:
    try:
        tensors = safetensors.deserialize(data)  # type: ignore[no-untyped-call]
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        structure = json.loads((header.get("__metadata__") or {}).get(_STRUCTURE_KEY, "null"))
    except (safetensors.SafetensorError, ValueError) as error:
        if data.startswith((b"PK\x03\x04", b"\x80\x02\x8a", b"\x80\x04\x95", b"\x80\x05\x95")):
            raise CheckpointError(
                f"{source} is a pickle, as torch.save writes, and could run code. If you trust it, "
                "use load_weights(model, torch.load(path, weights_only=True))."
            ) from None
        raise CheckpointError(f"{source} is no whole safetensors file: {error}") from error
    arrays = {}
    for name, tensor in tensors:
        if tensor["dtype"] not in DTYPES:
            raise CheckpointError(f"{name} in {source} is {tensor['dtype']}, which libddp lacks.")
        arrays[name] = Stored(DTYPES[tensor["dtype"]], tuple(tensor["shape"]), tensor["data"])
    return Saved(structure, arrays)
