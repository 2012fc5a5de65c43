"""Loads the C handlers and registers them with XLA."""

import ctypes
import os

import jax

import libddp
from libddp import _paths

_library = ctypes.CDLL(_paths.installed_file("lib", "libddp_jax.so"))
_library.ddp_jax_load.restype = ctypes.c_char_p
_library.ddp_jax_borrow.argtypes = [ctypes.c_void_p]
_library.ddp_jax_borrow.restype = ctypes.c_int64

if _problem := _library.ddp_jax_load(os.fsencode(libddp.library_path())):
    raise ImportError(f"libddp.jax cannot use {libddp.library_path()}: {os.fsdecode(_problem)}")

GIVE_BACK = ctypes.cast(_library.ddp_jax_give_back, ctypes.c_void_p).value or 0


def borrow(address: int) -> int:
    """The number by which compiled programs name the communicator at this address."""
    number: int = _library.ddp_jax_borrow(address)
    if not number:
        raise MemoryError
    return number


def register(name: str) -> str:
    """Returns the target of the custom call. JAX keeps CUDA's until that backend starts."""
    target = f"libddp_{name}"
    for suffix, platform in (("cpu", "cpu"), ("cuda", "CUDA")):
        handler = getattr(_library, f"ddp_jax_{name}_{suffix}")
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handler), platform=platform)
    return target
