"""Moves gradients into buckets on a GPU, with one kernel for each bucket."""

from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

from libddp import Buckets, UnsupportedError

from . import _internals
from ._slot import Slot


class Packer:
    """A gradient waits until the rest of its bucket has arrived. All that wait share a stream."""

    def __init__(self, buckets: Buckets, device: torch.device, slots: Iterable[Slot]) -> None:
        self._set = buckets
        self._index = device.index
        self._sizes = Counter(slot.bucket for slot in slots)
        self._arrived: dict[int, set[Slot]] = {bucket: set() for bucket in self._sizes}
        self._waiting: dict[int, dict[Slot, Tensor]] = {}  # parameters, by bucket
        self._stream = torch.cuda.current_stream(device)
        self._address = self._stream.cuda_stream
        buckets.set_stream(self._address)

    def follow_stream(self) -> None:
        """Autograd runs each parameter's hook in the stream of its forward pass."""
        if _internals.raw_stream(self._index) == self._address:
            return
        if torch.cuda.is_current_stream_capturing():
            raise UnsupportedError(
                "A synchronised backward pass cannot be captured in a CUDA graph. Capture only the "
                "model's layers, with torch.cuda.make_graphed_callables or torch.compile."
            )
        current = torch.cuda.current_stream(self._index)
        # The allocator reuses a freed gradient in its own stream, so it is copied there.
        with torch.cuda.stream(self._stream):
            self._pack_all()
        current.wait_stream(self._stream)
        self._set.set_stream(current.cuda_stream)
        self._stream, self._address = current, current.cuda_stream

    def add(self, slot: Slot, parameter: Tensor) -> None:
        """The set hears of the slot once it is packed, if it is marked ready by then."""
        self.follow_stream()
        bucket = slot.bucket
        self._waiting.setdefault(bucket, {})[slot] = parameter
        arrived = self._arrived[bucket]
        arrived.add(slot)
        if len(arrived) == self._sizes[bucket]:
            self._pack(bucket)

    def flush(self) -> None:
        self.follow_stream()
        self._pack_all()

    def forget(self) -> None:
        self._waiting.clear()
        for arrived in self._arrived.values():
            arrived.clear()

    def _pack_all(self) -> None:
        for bucket in list(self._waiting):
            self._pack(bucket)

    def _pack(self, bucket: int) -> None:
        waiting = self._waiting.pop(bucket)
        views, gradients = [], []
        for slot, parameter in waiting.items():
            gradient = parameter.grad
            if gradient is not None and not slot.holds(gradient):
                parameter.grad = view = slot.tensor()
                views.append(view)
                gradients.append(gradient)
        if views:
            with torch.no_grad():
                _internals.copy_all(views, gradients)
        for slot in waiting:
            if slot.ready:
                self._set.ready(slot.index)
