"""The optimizer that a config names."""

import inspect
from typing import Any

import jax

from libddp import ArgumentError
from libddp.jax import optax as built_in

from .._config import Config

_BUILT_IN: dict[str, Any] = {
    "optax.sgd": built_in.sgd,
    "optax.adam": built_in.adam,
    "optax.adamw": built_in.adamw,
}


def optimizer_of(settings: Config) -> tuple[Any, Any]:
    """The optimizer and its learning rate. It is a built-in one wherever that can be, so that all
    strategies take it and each other's checkpoints."""
    named, scheduler = settings.optimizer, settings.scheduler
    if named is None or not named.is_optax:
        raise ArgumentError(
            "There is no Optax optimizer. Set self.optimizer in setup(), or name one in the "
            "config, as in optimizer='optax.adamw'."
        )
    params = named.params | ({} if scheduler is None else {"learning_rate": scheduler.build()})
    own = _BUILT_IN.get(named.name)
    runs_here = jax.default_backend() == "cpu" or settings.strategy != "sharded"
    if own and runs_here and params.keys() <= inspect.signature(own).parameters.keys():
        return own(**params), params["learning_rate"]
    return named.build(**params), params["learning_rate"]
