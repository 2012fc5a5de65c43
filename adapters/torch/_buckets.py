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
from libddp._strategies import StrategyName, check_strategy

from . import _internals
from ._device import (
    CPU,
    DeviceScale,
    DeviceStatistics,
    Found,
    Scale,
    cuda_device,
    stream_at,
    stream_of,
    value_of,
)
from ._inventory import Spec, dtype_name
from ._packer import Packer
from ._slot import Slot, tensor_over
from ._wire import stored_capsule

# For each dtype of gradient: the library's element, and how many of them make one value.
_ELEMENTS = {
    "float16": ("float16", 1),
    "bfloat16": ("bfloat16", 1),
    "float32": ("float32", 1),
    "float64": ("float64", 1),
    "complex64": ("float32", 2),
    "complex128": ("float64", 2),
}

Reduce = Callable[[Tensor, Communicator], object]


class BucketOptions(NamedTuple):
    bucket_bytes: int | None = None
    compression: torch.dtype | None = None
    error_feedback: bool = False
    reduce: Reduce | None = None
    strategy: StrategyName = "allreduce"
    staleness: int | None = 0

    @property
    def spreads_optimizer(self) -> bool:
        return self.strategy not in ("allreduce", "byteps")

    def check(self) -> None:
        check_strategy(self.strategy, self.staleness)
        if self.reduce is not None and self.strategy != "allreduce":
            raise ArgumentError(f"reduce excludes strategy={self.strategy!r}. Pass only one.")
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


class GradientBuckets:
    """The buckets for one state of a model. Making them is collective."""

    def __init__(
        self,
        comm: Communicator,
        specs: list[Spec],
        options: BucketOptions,
        gpu: torch.device | None,
    ) -> None:
        self.specs = specs
        self.slots: dict[str, Slot] = {}
        self.begun = False
        self._set: Buckets | None = None
        self._reduce_comm: Communicator | None = None
        self.device = cuda_device(gpu) if any(s.grad_dtype and s.is_cuda for s in specs) else CPU
        self.whole: list[Tensor] = []  # each bucket, on a GPU
        self._packer: Packer | None = None
        self._device_statistics: DeviceStatistics | None = None
        self._has_residuals = options.error_feedback
        self._residual_scale: Scale = 1.0  # the loss scale that the last step's result still had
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
            device=self.device.index,
            strategy=options.strategy,
            staleness=options.staleness,
        )
        for spec in dense:
            element, parts = _ELEMENTS[spec.grad_dtype]
            self._set.declare(spec.name, math.prod(spec.shape) * parts, element)
        self._set.commit()
        for index, spec in enumerate(dense):
            bucket = self._set.bucket_of(index)
            self.slots[spec.name] = Slot(index, bucket, spec, self._set.gradient(index))
        if self.device != CPU:
            self._packer = Packer(self._set, self.device, self.slots.values())
            self.whole = [tensor_over(self._set.bucket(i)) for i in range(self._set.bucket_count)]
            self._device_statistics = DeviceStatistics(tensor_over(self._set.device_statistics()))

    def begin(
        self,
        weight: float,
        multiplier: float,
        watched: Mapping[str, Tensor],
        loss_scale: Scale,
        unscales: bool,
    ) -> None:
        if self._set is None or self.begun:
            return
        if self._packer is not None:
            self._packer.follow_stream()
        removed, kept = (loss_scale, 1.0) if unscales else (1.0, loss_scale)
        if self._has_residuals and kept != self._residual_scale:
            if residuals := list(self._residuals().values()):
                _internals.multiply_all(residuals, value_of(kept) / value_of(self._residual_scale))
            self._residual_scale = kept
        # Parameters may move or die between steps, so the one that is sampled is lent only now.
        index = self._set.next_watched()
        if index is None or (parameter := watched.get(self._names[index])) is None:
            _begin(self._set, weight, multiplier, removed)
        else:
            self._set.watch(index, stored_capsule(parameter))
            try:
                _begin(self._set, weight, multiplier, removed)
            finally:
                self._set.watch(index, None)
        self.begun = True

    def take(self, slot: Slot, parameter: Tensor, gradient: Tensor, is_final: bool) -> None:
        """Moves a dense gradient into its bucket. A final one may be sent."""
        slot.ready = is_final
        if self._packer is not None:
            self._packer.add(slot, parameter)
            return
        slot.take(parameter, gradient)
        if is_final:
            assert self._set is not None
            self._set.ready(slot.index)

    def leave_backward(self, *, accumulates: bool) -> None:
        if self._packer is not None:
            if accumulates:
                self._packer.flush()
            self._packer.forget()

    def finish(self) -> StepResult | None:
        """None if the model has no dense gradient."""
        if self._set is None:
            return None
        if self._packer is not None:
            self._packer.flush()
        self._reset()
        self._set.finish()
        return self._set.peek()

    def cancel(self) -> None:
        if self._set is not None:
            self.begin(0.0, 0.0, {}, self._residual_scale, unscales=False)
            self._reset()
            if self._packer is not None:
                self._packer.follow_stream()
            self._set.cancel()

    def statistics(self) -> Found:
        """On a GPU they hold until the next step."""
        if self._set is None:
            return Statistics()
        return self._device_statistics or self._set.statistics()

    def save_residuals(self) -> dict[str, Tensor]:
        residuals = self._residuals()
        saved = {name: torch.empty_like(residual) for name, residual in residuals.items()}
        self._copy(residuals, saved, 1 / float(self._residual_scale))
        return saved

    def load_residuals(self, saved: Mapping[str, Tensor]) -> None:
        residuals = self._residuals()
        if odd := sorted(residuals.keys() ^ saved.keys()):
            raise ArgumentError(
                f"'{odd[0]}' has a residual {'here but not' if odd[0] in residuals else 'only'} in "
                "what was saved. Load them with the same model, options and hosts."
            )
        loaded = {name: torch.as_tensor(saved[name], device=self.device) for name in residuals}
        if found := libddp.scale_tensors(loaded).name:
            raise ArgumentError(f"The residual of '{found}' is not finite, so it is damaged.")
        self._copy(loaded, residuals, float(self._residual_scale))

    def _copy(self, tensors: dict[str, Tensor], out: dict[str, Tensor], factor: float) -> None:
        if tensors:
            libddp.copy_tensors(tensors, out, factor, stream=stream_of(self.device))

    def _residuals(self) -> dict[str, Tensor]:
        if self._set is None:
            return {}
        found = {name: self._set.residual(slot.index) for name, slot in self.slots.items()}
        return {name: tensor_over(memory) for name, memory in found.items() if memory is not None}

    def close(self) -> None:
        if self._set is not None:
            self._set.close()
        if self._reduce_comm is not None:
            self._reduce_comm.close()
        self._set = self._reduce_comm = self._packer = self._device_statistics = None
        self.slots, self.whole = {}, []

    def _reset(self) -> None:
        self.begun = False
        for slot in self.slots.values():
            slot.ready = False
        if self._packer is not None:
            self._packer.forget()


def _begin(buckets: Buckets, weight: float, multiplier: float, scale: Scale) -> None:
    if isinstance(scale, DeviceScale) and scale.scaler is not None:
        buckets.begin(weight, multiplier, scaler=scale.scaler)
    else:
        buckets.begin(weight, multiplier, float(scale))


def _run_reduce(
    reduce: Reduce, comm: Communicator, own: Communicator, bucket: int, memory: Memory
) -> None:
    try:
        if memory.device is not None:
            # The thread is the set's own, so nothing need be put back.
            device = torch.device("cuda", memory.device)
            torch.cuda.set_device(device)
            torch.cuda.set_stream(stream_at(memory.stream, device))
        reduce(tensor_over(memory), own)
    except libddp.Error:
        raise
    except Exception as error:
        # The step may end elsewhere than in finish(), which alone would show this exception.
        comm.abort(f"its reduce function raised {error!r} on bucket {bucket}.")
        raise
