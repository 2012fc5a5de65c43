"""The C ABI's tensor passes through ctypes, as a host calls them that keeps its list of tensors."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_double, c_int32, c_size_t, c_void_p, sizeof
from pathlib import Path

import torch
from torch import Tensor

import libddp

CUDA = 1
DTYPES = {torch.float32: 1, torch.float64: 2, torch.float16: 3, torch.bfloat16: 4}

library = ctypes.CDLL(str(next((Path(libddp.__file__).parent / "lib").glob("libddp.so*"))))
library.ddp_last_error.restype = c_char_p


class AbiTensor(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("name", c_char_p),
        ("count", c_size_t),
        ("dtype", c_int32),
        ("device_type", c_int32),
        ("data", c_void_p),
    )


class Options(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("device_type", c_int32),
        ("device_index", c_int32),
        ("stream", c_void_p),
        ("timeout_seconds", c_double),
        ("label", c_char_p),
        ("group", c_void_p),
        ("device_statistics", c_void_p),
        ("unscale", c_void_p),
    )


def require(status: int) -> None:
    if status:
        raise RuntimeError(library.ddp_last_error().decode())


class FusedPass:
    """Multiplies by factor / scale in the current stream, and leaves statistics on the device."""

    def __init__(self, tensors: Sequence[Tensor], factor: float, scale: float) -> None:
        self.scaler = c_void_p()
        self.factor = c_double(factor)
        self.list = (AbiTensor * len(tensors))(
            *(
                AbiTensor(sizeof(AbiTensor), None, t.numel(), DTYPES[t.dtype], CUDA, t.data_ptr())
                for t in tensors
            )
        )
        self.count = c_size_t(len(tensors))
        self.statistics = torch.zeros(3, dtype=torch.float64, device="cuda")
        require(library.ddp_scaler_create(c_double(scale), None, byref(self.scaler)))
        self.options = Options(
            sizeof(Options),
            CUDA,
            torch.cuda.current_device(),
            torch.cuda.current_stream().cuda_stream,
            device_statistics=self.statistics.data_ptr(),
            unscale=self.scaler,
        )
        require(library.ddp_scaler_move(self.scaler, byref(self.options), None))

    def __del__(self) -> None:
        library.ddp_scaler_destroy(self.scaler)

    def __call__(self) -> None:
        options = byref(self.options)
        require(library.ddp_tensors_scale(self.list, self.count, self.factor, None, options))

    @property
    def norm(self) -> float:
        return float(self.statistics[0].sqrt())
