"""Reads __cuda_array_interface__ and frameworks' streams, for the extension."""

import math
import operator
import sys
from typing import Any, NamedTuple

_DLPACK_CUDA = 2
_NATIVE_ORDERS = ("|", "=", "<" if sys.byteorder == "little" else ">")


class CudaArray(NamedTuple):
    address: int
    nbytes: int
    kind: str  # NumPy's letter
    itemsize: int
    read_only: bool
    contiguous: bool
    stream: int  # 0 if it names none


def stream_address(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        _, stream = protocol() if callable(protocol) else protocol
    return operator.index(getattr(stream, "cuda_stream", getattr(stream, "ptr", stream)))


def is_on_device(array: Any) -> bool:
    """For an array whose buffer protocol has failed, as CuPy's and JAX's do on a GPU."""
    try:
        if hasattr(array, "__dlpack_device__"):
            return bool(array.__dlpack_device__()[0] == _DLPACK_CUDA)
        return hasattr(array, "__cuda_array_interface__")
    except Exception:
        return False


def named_stream(array: Any) -> int:
    """The stream in which an array says that it is being used, or 0."""
    try:
        return operator.index(array.__cuda_array_interface__.get("stream") or 0)
    except Exception:  # DLPack has dtypes for which this protocol raises
        return 0


def describe(array: Any) -> CudaArray | None:
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface is None:
        return None
    shape = [operator.index(length) for length in interface["shape"]]
    typestr = interface["typestr"]
    order, kind, itemsize = typestr[0], typestr[1], int(typestr[2:].partition("[")[0])
    if order not in _NATIVE_ORDERS or kind == "O" or itemsize < 1:
        raise ValueError(f"its type {typestr!r} is no plain one in this machine's byte order")
    if interface.get("mask") is not None:
        raise ValueError("it has a mask")
    if min(shape, default=0) < 0:
        raise ValueError(f"its shape is {shape}")
    nbytes = math.prod(shape) * itemsize
    strides = interface.get("strides")
    contiguous = (
        strides is None
        or nbytes == 0
        or all(
            length == 1 or stride == math.prod(shape[dim + 1 :]) * itemsize
            for dim, (length, stride) in enumerate(zip(shape, strides, strict=True))
        )
    )
    address, read_only = interface["data"]
    stream = interface.get("stream") or 0
    return CudaArray(address or 0, nbytes, kind, itemsize, read_only, contiguous, stream)
