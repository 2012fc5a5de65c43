"""Gloo through torch.distributed, in the C harness. Arguments: its library, then its own."""

import ctypes
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_size_t, c_void_p
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

Operation = Callable[[], object]
Counts = POINTER(c_size_t)
PREPARE = CFUNCTYPE(
    c_bool, c_char_p, c_bool, c_void_p, c_size_t, c_void_p, c_size_t, Counts, Counts
)


def operation(
    name: str, source: torch.Tensor, result: torch.Tensor, sent: list[int], got: list[int]
) -> Operation | None:
    is_root = dist.get_rank() == 0
    operations: dict[str, Callable[[], Operation]] = {
        "barrier": lambda: dist.barrier,
        "allreduce": lambda: partial(dist.all_reduce, result),
        "broadcast": lambda: partial(dist.broadcast, result, 0),
        "reduce": lambda: partial(dist.reduce, result, 0),
        "allgather": lambda: partial(dist.all_gather_into_tensor, result, source),
        "reduce_scatter": lambda: partial(dist.reduce_scatter_tensor, result, source),
        "gather": lambda: partial(dist.gather, source, blocks(result, got) if is_root else None, 0),
        "scatter": lambda: partial(
            dist.scatter, result, blocks(source, sent) if is_root else None, 0
        ),
        "alltoall": lambda: partial(dist.all_to_all_single, result, source),
        "reduce_scatterv": lambda: partial(dist.reduce_scatter, result, blocks(source, sent)),
        "alltoallv": lambda: partial(dist.all_to_all_single, result, source, got, sent),
    }
    return operations[name]() if name in operations else None


def blocks(tensor: torch.Tensor, counts: list[int]) -> list[torch.Tensor]:
    return list(torch.split(tensor, counts))


def tensor_at(address: int, size: int, dtype: torch.dtype) -> torch.Tensor:
    if size == 0:
        return torch.empty(0, dtype=dtype)
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype)


class Gloo:
    chosen: Operation | None = None

    def prepare(
        self,
        name: bytes,
        is_bfloat16: bool,
        source: int,
        source_size: int,
        result: int,
        result_size: int,
        sent: Sequence[int],
        got: Sequence[int],
    ) -> bool:
        dtype, ranks = torch.bfloat16 if is_bfloat16 else torch.float32, dist.get_world_size()
        tensors = tensor_at(source, source_size, dtype), tensor_at(result, result_size, dtype)
        self.chosen = operation(name.decode(), *tensors, list(sent[:ranks]), list(got[:ranks]))
        return self.chosen is not None

    def run(self) -> None:
        assert self.chosen
        self.chosen()


def end_rank(failure: Any) -> None:
    """ctypes would print an exception in a callback, and go on."""
    traceback.print_exception(failure.exc_value)
    os._exit(1)


def main(library: str, *arguments: str) -> int:
    harness, gloo, plain = ctypes.CDLL(library), Gloo(), CFUNCTYPE(None)
    callbacks = {
        "python_open": plain(lambda: dist.init_process_group("gloo")),
        "python_prepare": PREPARE(gloo.prepare),
        "python_run": plain(gloo.run),
        "python_close": plain(dist.destroy_process_group),
    }
    for name, callback in callbacks.items():
        c_void_p.in_dll(harness, name).value = ctypes.cast(callback, c_void_p).value
    sys.unraisablehook = end_rank
    words = [os.fsencode(word) for word in (library, *arguments)]
    return int(harness.main(len(words), (c_char_p * len(words))(*words)))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
