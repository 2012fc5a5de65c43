"""A bucket set, seen as one gradient tensor for each parameter."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from libddp import Buckets, Communicator, Memory, StepResult, UnsupportedError

from ._inventory import Spec, dtype_named
from ._wire import stored_bytes

# For each dtype of gradient: the library's element, and how many of them make one value.
_ELEMENTS = {
    "float16": ("float16", 1),
    "bfloat16": ("bfloat16", 1),
    "float32": ("float32", 1),
    "float64": ("float64", 1),
    "complex64": ("float32", 2),
    "complex128": ("float64", 2),
}


def require_reducible(specs: Sequence[Spec]) -> None:
    for spec in specs:
        if spec.grad_dtype and spec.grad_dtype not in _ELEMENTS:
            raise UnsupportedError(
                f"'{spec.name}' has {spec.grad_dtype} gradients. "
                f"libddp reduces {', '.join(_ELEMENTS)}."
            )


class Slot:
    """One parameter's place in a bucket."""

    __slots__ = ("_address", "_memory", "_view", "arrivals", "expected", "index", "ready", "spec")

    def __init__(self, index: int, spec: Spec, memory: Memory) -> None:
        self.index = index
        self.spec = spec
        self.arrivals = 0  # in this backward pass
        self.expected = 0  # the most that any pass has had
        self.ready = False
        self._memory = memory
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

    def show(self, parameter: Tensor) -> None:
        gradient = parameter.grad
        if gradient is None or gradient.is_sparse or gradient.data_ptr() != self._address:
            parameter.grad = self.tensor()


class GradientBuckets:
    """The buckets for one state of a model. Making them is collective."""

    def __init__(self, comm: Communicator, specs: list[Spec], bucket_bytes: int | None) -> None:
        self.specs = specs
        self.slots: dict[str, Slot] = {}
        self.begun = False
        self._set: Buckets | None = None
        dense = [spec for spec in specs if spec.grad_dtype and not spec.sparse and all(spec.shape)]
        self._names = [spec.name for spec in dense]
        if not dense:
            return
        self._set = Buckets(comm, bucket_bytes=bucket_bytes)
        for spec in dense:
            element, parts = _ELEMENTS[spec.grad_dtype]
            self._set.declare(spec.name, math.prod(spec.shape) * parts, element)
        self._set.commit()
        for index, spec in enumerate(dense):
            self.slots[spec.name] = Slot(index, spec, self._set.tensor(index))

    def begin(self, weight: float, multiplier: float, watched: Mapping[str, Tensor]) -> None:
        if self._set is None or self.begun:
            return
        # Parameters may move or die between steps, so the one that is sampled is lent only now.
        index = self._set.next_watched()
        if index is None or (parameter := watched.get(self._names[index])) is None:
            self._set.begin(weight, multiplier)
        else:
            self._set.watch(index, to_dlpack(stored_bytes(parameter)))
            try:
                self._set.begin(weight, multiplier)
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
            self.begin(0.0, 0.0, {})
            self._reset()
            self._set.cancel()

    def close(self) -> None:
        if self._set is not None:
            self._set.close()
        self._set = None
        self.slots = {}

    def _reset(self) -> None:
        self.begun = False
        for slot in self.slots.values():
            slot.ready = False
