"""The loss scaler's state as a pytree. Its rules are the C library's."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp

import libddp

_MOST_STEPS = 2**31 - 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LossScale:
    """Multiply the loss by `scale`. Each step gives the LossScale for the next."""

    scale: jax.Array
    good_steps: jax.Array
    overflows: jax.Array
    rules: libddp.ScalerState = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, scaler: libddp.LossScaler | None = None) -> Self:
        """Starts from a scaler's scale, counters and rules; by default those of a new one."""
        if not isinstance(scaler, libddp.LossScaler | None):
            raise libddp.ArgumentError(f"scaler is {scaler!r}. Pass a libddp.LossScaler.")
        state = (scaler or libddp.LossScaler()).state
        if state.growth_interval > _MOST_STEPS:
            raise libddp.ArgumentError(
                f"growth_interval is {state.growth_interval}, but JAX counts only to {_MOST_STEPS}."
                " For a scale that never changes, set is_static."
            )
        return cls(
            jnp.float32(state.scale),
            jnp.int32(min(state.good_steps, _MOST_STEPS)),
            jnp.int32(min(state.overflows, _MOST_STEPS)),
            state._replace(scale=0.0, good_steps=0, overflows=0),
        )
