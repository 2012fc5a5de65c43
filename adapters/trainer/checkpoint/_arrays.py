"""The arrays of torch, JAX and NumPy as bytes, and back. Neither framework is imported here."""

import sys
from typing import Any, NamedTuple

import numpy as np

from ._errors import CheckpointError

# safetensors' codes, and the names that all three libraries use.
DTYPES = {
    "BOOL": "bool",
    "U8": "uint8",
    "U16": "uint16",
    "U32": "uint32",
    "U64": "uint64",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
}


class Stored(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    data: Any
    """The elements in C order, as a flat buffer."""


def kind_of(value: Any) -> str | None:
    """Whose array this is, if it is one."""
    if isinstance(value, np.ndarray):
        return "numpy"
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return "torch"
    # Not isinstance alone: Flax's variables pass for the arrays that they hold.
    jax = sys.modules.get("jax")
    if (
        jax
        and isinstance(value, jax.Array | jax.ShapeDtypeStruct)
        and jax.tree_util.all_leaves([value])
    ):
        return "jax"
    return None


def dtype_name(array: Any) -> str:
    return str(getattr(array.dtype, "name", array.dtype)).removeprefix("torch.")


def to_stored(array: Any) -> Stored:
    """Shares the array's memory if that is dense and on the host."""
    if kind_of(array) == "torch":
        torch = sys.modules["torch"]
        dense = array.detach().cpu().resolve_conj().resolve_neg().contiguous()
        # A single element counts as contiguous with any stride, which view() then refuses.
        data = dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()
    else:
        host = np.asarray(array)
        data = np.ascontiguousarray(host, host.dtype.newbyteorder("=")).reshape(-1).view(np.uint8)
    return Stored(dtype_name(array), tuple(array.shape), data)


def from_stored(stored: Stored, kind: str) -> Any:
    """An array of that kind, or NumPy's if that framework is not imported. It takes the memory."""
    if kind == "torch" and (torch := sys.modules.get("torch")):
        dtype = getattr(torch, stored.dtype)
        if not stored.data:
            return torch.empty(stored.shape, dtype=dtype, device="cpu")
        return torch.frombuffer(stored.data, dtype=dtype).view(stored.shape).detach()
    array = np.frombuffer(stored.data, _numpy_dtype(stored.dtype)).reshape(stored.shape)
    if kind == "jax" and (jax := sys.modules.get("jax")):
        return jax.numpy.asarray(array)
    return array


def _numpy_dtype(name: str) -> Any:
    if not name.startswith(("bfloat", "float8")):
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError as error:
        raise CheckpointError(
            f"NumPy has no {name}. Import torch before loading, or `pip install ml_dtypes`."
        ) from error
    return getattr(ml_dtypes, name)
