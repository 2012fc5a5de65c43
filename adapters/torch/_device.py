"""Values that stay on a GPU, so that a step need not wait for it."""

from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor

from libddp import LossScaler, Statistics

from . import _internals

CPU = torch.device("cpu")


def stream_of(device: torch.device) -> int | None:
    """The address of the current stream, for the library's `stream` arguments."""
    return _internals.raw_stream(device.index) if device.type == "cuda" else None


def cuda_device(known: torch.device | None) -> torch.device:
    """Another rank can only say "cuda", and leaves the index to this one."""
    return known or torch.device("cuda", torch.cuda.current_device())


def stream_at(address: int, device: torch.device) -> Any:
    if address == 0:
        return torch.cuda.default_stream(device)
    return torch.cuda.ExternalStream(address, device)  # type: ignore[no-untyped-call]


class DeviceStatistics:
    """Like libddp.Statistics, but each field is a tensor on the GPU, and no place is named."""

    def __init__(self, values: Tensor) -> None:
        self.values = values  # a ddp_device_statistics

    @classmethod
    def empty(cls, device: torch.device) -> Self:
        return cls(torch.empty(3, dtype=torch.float64, device=device))

    @classmethod
    def overflow_of(cls, device: torch.device, results: Iterable["Found"]) -> Self:
        """New ones, in which only `not_finite` stands for all the results."""
        on_device, overflowed = [], False
        for found in results:
            if isinstance(found, Statistics):
                overflowed |= found.not_finite
            else:
                on_device.append(found)
        worst = cls(on_device[0].values.clone() if on_device else cls.empty(device).values.zero_())
        for found in on_device[1:]:
            worst.not_finite.clamp_(min=found.not_finite)
        if overflowed:
            worst.not_finite.fill_(1)
        return worst

    @property
    def sum_of_squares(self) -> Tensor:
        return self.values[0]

    @property
    def max_abs(self) -> Tensor:
        return self.values[1]

    @property
    def not_finite(self) -> Tensor:
        """0 or 1 in float32, as fused optimizers take it."""
        return self.values.view(torch.float32)[4]

    @property
    def norm(self) -> Tensor:
        return self.sum_of_squares.sqrt()


class DeviceScale:
    """A scaler's scale between two updates. Comparing two by identity needs no wait."""

    def __init__(self, scaler: LossScaler, live: Tensor, known: float | None) -> None:
        self.scaler: LossScaler | None = scaler  # None once that has moved on
        self.value = live.clone()
        self.known = known

    def __float__(self) -> float:
        """Waits for the device."""
        if self.known is None:
            self.known = self.value.item()
        return self.known


Found = Statistics | DeviceStatistics
Scale = float | DeviceScale


def value_of(scale: Scale) -> float | Tensor:
    return scale.value if isinstance(scale, DeviceScale) else scale


def are_equal(one: Scale, other: Scale) -> bool:
    return one is other or float(one) == float(other)
