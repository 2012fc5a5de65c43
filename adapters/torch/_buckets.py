"""A bucket set, seen as one gradient tensor for each parameter."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import libddp
from libddp import (
    ArgumentError,
    Buckets,
    Communicator,
    Memory,
    Statistics,
    StepResult,
    UnsupportedError,
)

from ._inventory import Spec, dtype_name, dtype_named
from ._wire import capsule_of, stored_bytes

# For each dtype of gradient: the library's element, and how many of them make one value.
_ELEMENTS = {
    "float16": ("float16", 1),
    "bfloat16": ("bfloat16", 1),
    "float32": ("float32", 1),
    "float64": ("float64", 1),
    "complex64": ("float32", 2),
    "complex128": ("float64", 2),
}
_SAMPLES = 16

Reduce = Callable[[Tensor, Communicator], object]


class BucketOptions(NamedTuple):
    bucket_bytes: int | None = None
    compression: torch.dtype | None = None
    error_feedback: bool = False
    reduce: Reduce | None = None

    def check(self) -> None:
        size = self.bucket_bytes
        if size is not None and (not isinstance(size, int) or size <= 0):
            raise ArgumentError(f"bucket_bytes is {size!r}; it must be a positive integer.")
        if self.compression not in (None, torch.bfloat16, torch.float16):
            raise ArgumentError(
                f"compression is {self.compression!r}. Pass torch.bfloat16 or torch.float16."
            )
        if self.error_feedback and not self.compression:
            raise ArgumentError("error_feedback needs compression. Pass both or neither.")
        if self.reduce is not None and (self.compression or not callable(self.reduce)):
            raise ArgumentError("reduce must be a function, and excludes compression.")


def require_reducible(specs: Sequence[Spec]) -> None:
    for spec in specs:
        if spec.grad_dtype and spec.grad_dtype not in _ELEMENTS:
            raise UnsupportedError(
                f"'{spec.name}' has {spec.grad_dtype} gradients. "
                f"libddp reduces {', '.join(_ELEMENTS)}."
            )


class Slot:
    """One parameter's place in a bucket."""

    __slots__ = (
        "_address",
        "_memory",
        "_probe",
        "_view",
        "arrivals",
        "expected",
        "index",
        "ready",
        "spec",
    )

    def __init__(self, index: int, spec: Spec, memory: Memory) -> None:
        self.index = index
        self.spec = spec
        self.arrivals = 0  # in this backward pass
        self.expected = 0  # the most that any pass has had
        self.ready = False
        self._memory = memory
        halves = memoryview(memory).cast("B").cast("H")
        # An odd stride meets every part of a wider value.
        self._probe = halves[:: len(halves) // _SAMPLES | 1]
        self._view = self._map()
        self._address = self._view.data_ptr()

    def _map(self) -> Tensor:
        # A storage of its own: torch.save of one gradient must not write the whole bucket.
        flat = torch.frombuffer(self._memory, dtype=dtype_named(self.spec.grad_dtype))
        return flat.as_strided(self.spec.shape, self.spec.strides)

    def tensor(self) -> Tensor:
        """A new tensor each time, since the user may point `.grad.data` elsewhere."""
        if self._view.data_ptr() != self._address:  # share_memory_() moved the storage
            self._view = self._map()
        return self._view.detach()

    def take(self, parameter: Tensor, gradient: Tensor) -> None:
        """Moves a dense gradient into the bucket, unless it was accumulated there."""
        if gradient.data_ptr() != self._address:
            parameter.grad = self.tensor().copy_(gradient.detach())

    def holds(self, gradient: Tensor) -> bool:
        return not gradient.is_sparse and gradient.data_ptr() == self._address

    def sample(self) -> bytes:
        return self._probe.tobytes()

    def show(self, parameter: Tensor) -> None:
        gradient = parameter.grad
        if gradient is None or not self.holds(gradient):
            parameter.grad = self.tensor()


class GradientBuckets:
    """The buckets for one state of a model. Making them is collective."""

    def __init__(self, comm: Communicator, specs: list[Spec], options: BucketOptions) -> None:
        self.specs = specs
        self.slots: dict[str, Slot] = {}
        self.begun = False
        self._set: Buckets | None = None
        self._reduce_comm: Communicator | None = None
        self._residual_scale = 1.0  # the loss scale that the last step's result still had
        dense = [spec for spec in specs if spec.grad_dtype and not spec.sparse and all(spec.shape)]
        self._names = [spec.name for spec in dense]
        if not dense:
            return
        hook = None
        if options.reduce is not None:
            self._reduce_comm = comm.split(0)
            hook = functools.partial(_run_reduce, options.reduce, comm, self._reduce_comm)
        self._set = Buckets(
            comm,
            bucket_bytes=options.bucket_bytes,
            compression=dtype_name(options.compression) if options.compression else None,
            error_feedback=options.error_feedback,
            reduce=hook,
            reduce_comm=self._reduce_comm,
        )
        for spec in dense:
            element, parts = _ELEMENTS[spec.grad_dtype]
            self._set.declare(spec.name, math.prod(spec.shape) * parts, element)
        self._set.commit()
        for index, spec in enumerate(dense):
            self.slots[spec.name] = Slot(index, spec, self._set.tensor(index))

    def begin(
        self,
        weight: float,
        multiplier: float,
        watched: Mapping[str, Tensor],
        loss_scale: float,
        unscales: bool,
    ) -> None:
        if self._set is None or self.begun:
            return
        removed, kept = (loss_scale, 1.0) if unscales else (1.0, loss_scale)
        if kept != self._residual_scale:
            libddp.scale_tensors(self._residuals(), kept / self._residual_scale)
            self._residual_scale = kept
        # Parameters may move or die between steps, so the one that is sampled is lent only now.
        index = self._set.next_watched()
        if index is None or (parameter := watched.get(self._names[index])) is None:
            self._set.begin(weight, multiplier, removed)
        else:
            self._set.watch(index, capsule_of(stored_bytes(parameter)))
            try:
                self._set.begin(weight, multiplier, removed)
            finally:
                self._set.watch(index, None)
        self.begun = True

    def launch(self, slot: Slot) -> None:
        assert self._set is not None
        slot.ready = True
        self._set.ready(slot.index)

    def finish(self) -> StepResult | None:
        """None if the model has no dense gradient."""
        if self._set is None:
            return None
        self._reset()
        self._set.finish()
        return self._set.result()

    def cancel(self) -> None:
        if self._set is not None:
            self.begin(0.0, 0.0, {}, self._residual_scale, unscales=False)
            self._reset()
            self._set.cancel()

    def statistics(self) -> Statistics:
        return Statistics() if self._set is None else self._set.statistics()

    def save_residuals(self) -> dict[str, Tensor]:
        residuals = self._residuals()
        saved = {
            name: torch.empty(memory.nbytes // 2, dtype=torch.bfloat16, device="cpu")
            for name, memory in residuals.items()
        }
        libddp.copy_tensors(residuals, saved, 1 / self._residual_scale)
        return saved

    def load_residuals(self, saved: Mapping[str, Tensor]) -> None:
        residuals = self._residuals()
        if odd := sorted(residuals.keys() ^ saved.keys()):
            raise ArgumentError(
                f"'{odd[0]}' has a residual {'here but not' if odd[0] in residuals else 'only'} in "
                "what was saved. Load them with the same model, options and hosts."
            )
        if found := libddp.scale_tensors(dict(saved)).name:
            raise ArgumentError(f"The residual of '{found}' is not finite, so it is damaged.")
        libddp.copy_tensors({n: saved[n] for n in residuals}, residuals, self._residual_scale)

    def _residuals(self) -> dict[str, Memory]:
        if self._set is None:
            return {}
        found = {name: self._set.residual(slot.index) for name, slot in self.slots.items()}
        return {name: memory for name, memory in found.items() if memory is not None}

    def close(self) -> None:
        if self._set is not None:
            self._set.close()
        if self._reduce_comm is not None:
            self._reduce_comm.close()
        self._set = self._reduce_comm = None
        self.slots = {}

    def _reset(self) -> None:
        self.begun = False
        for slot in self.slots.values():
            slot.ready = False


def _run_reduce(
    reduce: Reduce, comm: Communicator, own: Communicator, bucket: int, memory: Memory
) -> None:
    try:
        reduce(torch.frombuffer(memory, dtype=dtype_named(memory.dtype or "")), own)
    except libddp.Error:
        raise
    except Exception as error:
        # The step may end elsewhere than in finish(), which alone would show this exception.
        comm.abort(f"its reduce function raised {error!r} on bucket {bucket}.")
        raise
