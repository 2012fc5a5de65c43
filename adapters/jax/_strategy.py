"""The names of the strategies, and what the handlers get for them."""

from typing import Literal, NamedTuple, TypeAlias, get_args

import libddp

from . import _calls

Summing: TypeAlias = Literal["allreduce", "byteps"]
StrategyName: TypeAlias = Literal[
    "allreduce", "sharded", "sharded_gradients", "parameter_server", "byteps"
]

_NAMES: tuple[str, ...] = get_args(StrategyName)  # in the order of ddp_strategy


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
        return _calls.integers("set", [_NAMES.index(self.name), bound, owner])


def strategy_of(name: str, staleness: int | None = 0) -> Strategy:
    if not isinstance(name, str) or name not in _NAMES:
        raise libddp.ArgumentError(
            f"strategy is {name!r}. It must be one of {', '.join(map(repr, _NAMES))}."
        )
    if staleness is not None and (type(staleness) is not int or not 0 <= staleness < 2**31):
        raise libddp.ArgumentError(
            f"staleness is {staleness!r}. Give 0 for synchronous training, a number of updates, or "
            "None for no bound."
        )
    if staleness != 0 and name != "parameter_server":
        raise libddp.ArgumentError(
            f"staleness is {staleness}, but the strategy {name!r} is always synchronous. Leave it "
            "out, or use 'parameter_server'."
        )
    return Strategy(name, staleness)


def summing(name: str) -> Strategy:
    strategy = strategy_of(name)
    if not strategy.gives_whole_gradients:
        raise libddp.ArgumentError(
            f"With the strategy {name!r} no rank gets the whole gradient. Use "
            f"libddp.jax.optax.distributed(optimizer, strategy={name!r})."
        )
    return strategy
