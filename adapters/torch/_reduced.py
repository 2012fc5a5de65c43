"""What the fused pass has found and done, for as long as the gradients stay as it left them."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from . import _internals, _tensors
from ._buckets import GradientBuckets
from ._device import DeviceScale, Scale
from ._slot import Slot


class _Record(NamedTuple):
    name: str
    slot: Slot | None  # None if the gradient is not what its bucket's statistics describe
    version: int
    sample: bytes


class Reduced:
    is_wanted = False  # a program that neither scales nor clips keeps no records

    def __init__(
        self,
        buckets: GradientBuckets,
        parameters: Mapping[str, Tensor],
        loose: set[str],
        unscaled_by: Scale,
    ) -> None:
        self.statistics = buckets.statistics()
        self.device = buckets.device
        self.whole = buckets.whole
        self.unscaled_by = unscaled_by
        # The parameters whose gradients are unscaled although no GradScaler has asked for it yet.
        self.early: set[int] = set()
        self.records: dict[int, _Record] = {}
        for name, parameter in parameters.items():
            if (gradient := parameter.grad) is None:
                continue
            stays_scaled = unscaled_by != 1 and gradient.dtype is torch.float16
            slot = None if name in loose or stays_scaled else buckets.slots[name]
            version, sample = _internals.version(gradient), slot.sample() if slot else b""
            self.records[id(parameter)] = _Record(name, slot, version, sample)
            if unscaled_by != 1 and not stays_scaled:
                self.early.add(id(parameter))

    def is_unchanged(self, parameter: Tensor) -> bool:
        """A write through `.data` or NumPy moves no version, so the host compares a sample too."""
        _, slot, version, sample = self.records[id(parameter)]
        gradient = parameter.grad
        return (
            slot is not None
            and gradient is not None
            and slot.holds(gradient)
            and _internals.version(gradient) == version
            and slot.sample() == sample
        )

    def restore_scale(self, parameters: Iterable[Tensor]) -> None:
        """Gives gradients that were unscaled early the scale that torch would have left on them."""
        early = {self.records[id(p)].name: p for p in parameters if id(p) in self.early}
        self.early.difference_update(map(id, early.values()))
        if not (gradients := gradients_of(early)):
            return
        if isinstance(self.unscaled_by, DeviceScale):
            with torch.no_grad():
                _internals.multiply_all(list(gradients.values()), self.unscaled_by.value)
        else:
            _tensors.scale(gradients, self.unscaled_by)


def gradients_of(parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Sparse ones are coalesced first, since duplicates would falsify norms and hide overflow."""
    found = {}
    for name, parameter in parameters.items():
        gradient = parameter.grad
        if gradient is not None:
            if gradient.is_sparse and not gradient.is_coalesced():
                parameter.grad = gradient = gradient.coalesce()
            found[name] = gradient
    return found
