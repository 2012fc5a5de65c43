"""The order of work in a micro-batch pipeline, and its splits of a batch and of a model.

These functions only compute. `libddp.torch.Pipeline` and `libddp.jax.Pipeline` run a whole one.
"""

import itertools
from collections.abc import Iterable
from enum import IntEnum
from typing import Literal

from libddp import _ext
from libddp._errors import ArgumentError

__all__ = ["Action", "Schedule", "schedule", "split_batch", "split_layers"]

Schedule = Literal["1f1b", "gpipe", "forward"]
_SCHEDULES = {"1f1b": 1, "gpipe": 2, "forward": 3}


class Action(IntEnum):
    """Activations go to the next stage, and gradients to the one before."""

    FORWARD = 1
    BACKWARD = 2
    RECV_ACTIVATION = 3
    SEND_ACTIVATION = 4
    RECV_GRADIENT = 5
    SEND_GRADIENT = 6


def schedule(
    kind: Schedule, stages: int, stage: int, micro_batches: int
) -> list[tuple[Action, int]]:
    """What a stage does for one batch, in order, and with which micro-batch.

    Start each send and receive without waiting, and wait for a receive before its pass.
    """
    if not isinstance(kind, str) or kind not in _SCHEDULES:
        raise ArgumentError(f"The schedule is {kind!r}. Pass '1f1b', 'gpipe' or 'forward'.")
    actions = _ext.pipeline_schedule(_SCHEDULES[kind], stages, stage, micro_batches)
    return [(Action(action), micro_batch) for action, micro_batch in actions]


def split_batch(samples: int, micro_batches: int) -> list[slice]:
    """At most that many micro-batches of one size. The last may be smaller, but not empty."""
    return _slices(_ext.pipeline_split_batch(samples, micro_batches))


def split_layers(costs: Iterable[float], stages: int) -> list[slice]:
    """Each stage's layers, such that the dearest stage costs the least that is possible."""
    return _slices(_ext.pipeline_split_layers(list(costs), stages))


def _slices(bounds: list[int]) -> list[slice]:
    return [slice(start, stop) for start, stop in itertools.pairwise(bounds)]
