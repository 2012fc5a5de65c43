"""Splits state into JSON and named arrays. docs/checkpoints.md has the format, which is frozen."""

import math
import sys
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np

from ._arrays import DTYPES, dtype_name, kind_of
from ._errors import CheckpointError
from ._files import Encoded
from ._objects import as_record, as_stateful

# Subclasses come first, so that they keep their type.
MAPPINGS: dict[str, type[Any]] = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}
SEQUENCES: dict[str, type[Any]] = {"list": list, "tuple": tuple, "set": set}

Path = tuple[Any, ...]


def encode(value: Any, what: str, *, strict: bool = True) -> Encoded:
    """Calls each state_dict(), and copies no array. Unless `strict`, passes over what it cannot."""
    encoder = _Encoder(what, strict)
    return Encoded(encoder.encode(value, ()), encoder.arrays)


class _Encoder:
    def __init__(self, what: str, strict: bool) -> None:
        self.what, self.strict = what, strict
        self.arrays: dict[str, Any] = {}

    def encode(self, value: Any, path: Path) -> Any:
        if isinstance(value, np.number | np.bool_):
            return self._array("scalar", np.asarray(value), path)
        if isinstance(value, float) and not math.isfinite(value):
            return ["float", repr(value)]
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, bytes | bytearray):
            return self._array("bytes", np.frombuffer(value, np.uint8), path)
        if (kind := kind_of(value)) == "torch":
            return self._tensor(value, path)
        if kind == "jax":
            return self._jax_array(value, path)
        if kind:
            return self._array(kind, value, path)
        if stateful := as_stateful(value):
            return self.encode(stateful.get(), path)
        if record := as_record(value):
            return self._mapping("dict", record.fields, path)
        if isinstance(value, Mapping):
            tags = (tag for tag, mapping in MAPPINGS.items() if isinstance(value, mapping))
            return self._mapping(next(tags, "dict"), value, path)
        for tag, sequence in SEQUENCES.items():
            if isinstance(value, sequence):
                return [tag, *(self.encode(item, (*path, at)) for at, item in enumerate(value))]
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.dtype):
            return ["torch dtype", str(value).removeprefix("torch.")]
        return self._refuse(
            path,
            f"a {type(value).__name__}",
            "State may hold arrays, numbers, strings, bytes, None and objects with state_dict() "
            "and load_state_dict(), in dicts, lists, tuples, sets, dataclasses and pytrees.",
        )

    def _mapping(self, tag: str, mapping: Mapping[Any, Any], path: Path) -> Any:
        pairs = (
            [self.encode(key, (*path, "key")), self.encode(item, (*path, key))]
            for key, item in mapping.items()
        )
        return [tag, *pairs]

    def _tensor(self, tensor: Any, path: Path) -> Any:
        torch = sys.modules["torch"]
        if tensor.is_sparse:
            parts = {"indices": tensor._indices(), "values": tensor._values()}
            encoded = [self._tensor(part, (*path, name)) for name, part in parts.items()]
            return ["torch sparse", *encoded, list(tensor.shape), tensor.is_coalesced()]
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            return self._refuse(path, "a tensor without data", "Initialise it first.")
        if tensor.layout != torch.strided or hasattr(tensor, "__tensor_flatten__"):
            what = f"a {type(tensor).__name__} of layout {tensor.layout}"
            return self._refuse(path, what, "Pass a plain, whole tensor, as from full_tensor().")
        return self._array("torch", tensor, path)

    def _jax_array(self, array: Any, path: Path) -> Any:
        jax = sys.modules["jax"]
        if is_jax_key(array):
            bits = jax.random.key_data(array) if isinstance(array, jax.Array) else None
            return ["jax key", self.encode(bits, path), str(jax.random.key_impl(array))]
        return self._array(
            "jax weak" if array.weak_type and not array.shape else "jax", array, path
        )

    def _array(self, tag: str, array: Any, path: Path) -> Any:
        if dtype_name(array) not in DTYPES.values():
            what = f"an array of {dtype_name(array)}"
            return self._refuse(path, what, f"Convert it to one of {', '.join(DTYPES.values())}.")
        name = ".".join(map(str, path)) or "value"
        while name in self.arrays or name == "__metadata__":
            name += "'"
        self.arrays[name] = array
        return [tag, name]

    def _refuse(self, path: Path, found: str, remedy: str) -> None:
        if self.strict:
            place = self.what + "".join(f"[{key!r}]" for key in path)
            raise CheckpointError(f"{place} is {found}, which a checkpoint cannot hold. {remedy}")


def is_jax_key(array: Any) -> bool:
    jax = sys.modules["jax"]
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))
