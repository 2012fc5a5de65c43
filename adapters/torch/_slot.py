"""One parameter's place in a bucket."""

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from libddp import Memory, copy_tensors

from ._inventory import Spec, dtype_named
from ._wire import capsule_of

_SAMPLES = 16
_LARGE_BYTES = 1 << 20


def tensor_over(memory: Memory, dtype: str | None = None) -> Tensor:
    """A flat view with a storage of its own."""
    element = dtype_named(dtype or memory.dtype or "uint8")
    if memory.device is None:
        return torch.frombuffer(memory, dtype=element)
    flat: Tensor = torch.from_dlpack(memory.__dlpack__())  # type: ignore[attr-defined]
    return flat if flat.dtype is element else flat.view(element).data


def _suits_the_library(values: Tensor, place: Tensor) -> bool:
    """Its copy prefetches or passes the caches by, and so beats torch's on one thread."""
    return (
        torch.get_num_threads() == 1
        and type(values) is Tensor
        and values.is_cpu
        and values.dtype is place.dtype is torch.float32
        and values.is_contiguous()
        and place.is_contiguous()
        and not values.is_neg()
    )


class Slot:
    __slots__ = (
        "_address",
        "_memory",
        "_probe",
        "_view",
        "arrivals",
        "bucket",
        "expected",
        "index",
        "ready",
        "spec",
    )

    def __init__(self, index: int, bucket: int, spec: Spec, memory: Memory) -> None:
        self.index = index
        self.bucket = bucket
        self.spec = spec
        self.arrivals = 0  # in this backward pass
        self.expected = 0  # the most that any pass has had
        self.ready = False
        self._memory = memory
        self._probe = memoryview(b"")  # reading a GPU's memory would wait for it
        if memory.device is None:
            halves = memoryview(memory).cast("B").cast("H")
            # An odd stride meets every part of a wider value.
            self._probe = halves[:: len(halves) // _SAMPLES | 1]
        self._view = self._map()
        self._address = self._view.data_ptr()

    def _map(self) -> Tensor:
        # A storage of its own: torch.save of one gradient must not write the whole bucket.
        flat = tensor_over(self._memory, self.spec.grad_dtype)
        return flat.as_strided(self.spec.shape, self.spec.strides)

    def tensor(self) -> Tensor:
        """A new tensor each time, since the user may point `.grad.data` elsewhere."""
        if self._view.data_ptr() != self._address:  # share_memory_() moved the storage
            self._view = self._map()
        return self._view.detach()

    def take(self, parameter: Tensor, gradient: Tensor) -> None:
        """Moves a dense gradient into the bucket, unless it was accumulated there."""
        if gradient.data_ptr() == self._address:
            return
        place, values = self.tensor(), gradient.detach()
        if place.nbytes >= _LARGE_BYTES and _suits_the_library(values, place):
            copy_tensors([capsule_of(values)], [self._memory])
            increment_version(place)
        else:
            place.copy_(values)
        parameter.grad = place

    def holds(self, gradient: Tensor) -> bool:
        return not gradient.is_sparse and gradient.data_ptr() == self._address

    def sample(self) -> bytes:
        return self._probe.tobytes()

    def show(self, parameter: Tensor) -> None:
        gradient = parameter.grad
        if gradient is None or not self.holds(gradient):
            parameter.grad = self.tensor()
