"""The order of an epoch's samples, and each rank's share of a step."""

import operator
from typing import Any

from libddp import _ext
from libddp._errors import ArgumentError


def whole_number(value: Any, name: str, least: int = 0, bits: int = 64) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = least - 1
    if isinstance(value, bool) or not least <= number < 1 << bits:
        raise ArgumentError(
            f"{name} is {value!r}. Pass a whole number from {least} to 2**{bits} - 1."
        )
    return number


class Sampler:
    """One epoch over `count` samples, each of which goes to exactly one rank.

    The order depends only on `count`, `shuffle`, `seed` and `epoch`. Each step takes the next
    `ranks * batch_size` samples, beginning after `start` of them.
    """

    def __init__(
        self,
        count: int,
        *,
        batch_size: int = 1,
        ranks: int = 1,
        shuffle: bool = False,
        drop_last: bool = False,
        seed: int = 0,
        epoch: int = 0,
        start: int = 0,
    ) -> None:
        self._fields = (
            whole_number(count, "count"),
            whole_number(seed, "seed"),
            whole_number(epoch, "epoch"),
            whole_number(start, "start"),
            whole_number(batch_size, "batch_size", least=1),
            whole_number(ranks, "ranks", least=1, bits=31),
            shuffle,
            drop_last,
        )
        self._steps = _ext.sampler_steps(self._fields)

    @property
    def steps(self) -> int:
        """The number of steps to the end of the epoch, which is the same for all ranks."""
        return self._steps

    def batch(self, step: int, rank: int = 0) -> list[int]:
        """A rank's samples in a step. It may have none in the last one, and has none after it."""
        return _ext.sampler_batch(self._fields, whole_number(step, "step"), rank)
