"""One parameter's place in a bucket."""

import torch
from torch import Tensor

from libddp import Memory

from ._inventory import Spec, dtype_named

_SAMPLES = 16


def tensor_over(memory: Memory, dtype: str | None = None) -> Tensor:
    """A flat view with a storage of its own."""
    element = dtype_named(dtype or memory.dtype or "uint8")
    if memory.device is None:
        return torch.frombuffer(memory, dtype=element)
    flat: Tensor = torch.from_dlpack(memory.__dlpack__())  # type: ignore[attr-defined]
    return flat if flat.dtype is element else flat.view(element).data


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
