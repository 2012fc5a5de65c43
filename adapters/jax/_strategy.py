"""The names of the strategies, and what the handlers get for them."""

from typing import Literal, NamedTuple, TypeAlias, get_args

import libddp
from libddp._strategies import NAMES, check_strategy

from . import _calls

Summing: TypeAlias = Literal["allreduce", "byteps"]


class Strategy(NamedTuple):
    name: str
    staleness: int | None = 0

    @property
    def is_sharded(self) -> bool:
        return self.name in ("sharded", "sharded_gradients")

    @property
    def gives_whole_gradients(self) -> bool:
        return self.name in get_args(Summing)

    def attribute(self, owner: int = 0) -> _calls.Attribute:
        """As set_kind in handlers/gradient_set.h."""
        bound = -1 if self.staleness is None else self.staleness
        return _calls.integers("set", [NAMES.index(self.name), bound, owner])


def strategy_of(name: str, staleness: int | None = 0) -> Strategy:
    check_strategy(name, staleness)
    return Strategy(name, staleness)


def summing(name: str) -> Strategy:
    strategy = strategy_of(name)
    if not strategy.gives_whole_gradients:
        raise libddp.ArgumentError(
            f"With the strategy {name!r} no rank gets the whole gradient. Use "
            f"libddp.jax.optax.distributed(optimizer, strategy={name!r})."
        )
    return strategy
