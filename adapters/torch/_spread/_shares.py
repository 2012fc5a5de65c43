"""Picks out, for a scaler or for clipping, the parameters whose gradients are spread."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from libddp import StateError, Statistics, UnsupportedError

from .._device import Scale, are_equal
from .._replica import replicas
from ._holding import By
from ._replica import SpreadReplica


class SpreadShare(NamedTuple):
    """Its statistics are those that `.grad` would show: scaled, until a scaler has unscaled it."""

    replica: SpreadReplica
    lacking: str | None  # a parameter with a gradient that was not asked for

    @property
    def _scale(self) -> float:
        outcome = self.replica.spread.buckets.outcome
        return 1.0 if outcome.is_unscaled else float(outcome.unscaled_by)

    def unscale(self, scale: Scale) -> Statistics:
        """The reduction has done it."""
        buckets = self.replica.spread.buckets
        if not are_equal(buckets.outcome.unscaled_by, scale):
            raise StateError(
                f"These gradients had the loss scale {float(buckets.outcome.unscaled_by):g}, but "
                f"the scaler has {float(scale):g}. Pass every loss of a step through its scale()."
            )
        buckets.outcome.is_unscaled = True
        return buckets.whole_statistics()

    def statistics(self, by: By) -> Statistics:
        if self.lacking is not None:
            raise UnsupportedError(
                f"Gradients that are spread can be clipped only all together, and '{self.lacking}' "
                "was left out. Pass all of the model's parameters, freeze that one, or call "
                "sync_gradients on each part of the model."
            )
        found = self.replica.spread.buckets.whole_statistics()
        if by == 2 and math.isnan(found.sum_of_squares):
            raise UnsupportedError(
                "The norm of gradients that are spread is not known once they are clipped by "
                "value. Clip by norm first."
            )
        return _times(found, self._scale)

    def clip(self, limit: float, found: Statistics, by: By) -> None:
        scale = self._scale if by == "value" else 1.0  # a norm's factor does not depend on it
        self.replica.clip(limit / scale, _times(found, 1 / scale), by)


def _times(found: Statistics, factor: float) -> Statistics:
    return found._replace(
        sum_of_squares=found.sum_of_squares * factor**2, max_abs=found.max_abs * factor
    )


def split_spread(parameters: Iterable[Tensor]) -> tuple[list[SpreadShare], list[Tensor]]:
    """The shares, in an order that is the same on all ranks, and the other parameters."""
    spread = [replica for replica in replicas if isinstance(replica, SpreadReplica)]
    if not spread:
        return [], list(parameters)
    rest = {id(parameter): parameter for parameter in parameters}
    shares = []
    for replica in sorted(spread, key=lambda replica: replica.order):
        buckets = replica.spread.buckets
        asked, lacking = [], None
        for name in buckets.outcome.shown:
            held = buckets.held[name]
            if held.has_gradient and rest.pop(id(held.parameter()), None) is not None:
                asked.append(held)
            else:
                lacking = name
        if not asked:
            continue
        for held in asked:
            replica.spread.require_current(held)
        shares.append(SpreadShare(replica, lacking))
    return shares, list(rest.values())
