"""What `distributed` needs of a strategy, and the strategies in which every rank updates all."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import libddp

from ._average import Step, Terms, average, leaf_name
from ._strategy import Strategy
from ._teams import Team


class Outcome(NamedTuple):
    updates: Any
    state: Any
    step: Step


def applies(step: Step) -> jax.Array:
    """handlers/step.c decides alike."""
    return (step.total_weight > 0) & (step.is_finite | (step.loss_scale is None))


def either(condition: jax.Array, act: Callable[[], Any], state_otherwise: Any) -> Any:
    """The updates and state that `act` gives, or else updates of zero.

    Optimizers may widen their state in the first update, so the branch that skips does so too.
    """
    traced = jax.jit(act)
    shapes, state_shapes = jax.eval_shape(traced)

    def skip() -> tuple[Any, Any]:
        zeros = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)
        return zeros, jax.tree.map(
            lambda array, shape: jnp.asarray(array, shape.dtype), state_otherwise, state_shapes
        )

    return jax.lax.cond(condition, traced, skip)


class Updater:
    """Gives the whole mean gradient to an optimizer whose state is the same on all ranks."""

    def __init__(self, optimizer: optax.GradientTransformation, strategy: Strategy) -> None:
        self.optimizer = optax.with_extra_args_support(optimizer)
        self.strategy = strategy

    def init(self, team: Team, params: Any) -> Any:
        return self.optimizer.init(params)

    def update(
        self,
        team: Team,
        gradients: Any,
        state: Any,
        params: Any,
        terms: Terms,
        like: Any,
        extra: Mapping[str, Any],
    ) -> Outcome:
        """`like` has the dtypes of the caller's gradients, which accumulation may have widened."""
        mean, step = average(gradients, team, terms, self.strategy)
        if terms.is_summed:
            mean = jax.tree.map(lambda m, given: m.astype(jnp.result_type(given)), mean, like)

        def act() -> Any:
            return self.optimizer.update(mean, state, params, **extra)

        updates, state = either(applies(step), act, state) if terms.may_skip else act()
        return Outcome(updates, state, step)

    def gather(self, team: Team, state: Any, params: Any) -> Any:
        return state

    def load(self, team: Team, whole: Any, params: Any) -> Any:
        return self.checked(whole, params)

    def checked(self, whole: Any, params: Any) -> Any:
        """A whole state, as JAX's arrays."""
        expected = jax.tree_util.tree_leaves_with_path(jax.eval_shape(self.optimizer.init, params))
        given = jax.tree.leaves(whole)
        remedy = "Pass what gather_state gave for the same optimizer and model."
        if len(given) != len(expected):
            raise libddp.ArgumentError(
                f"The optimizer's state has {len(given)} arrays, not {len(expected)}. {remedy}"
            )
        for array, (path, like) in zip(given, expected, strict=True):
            if jnp.shape(array) != like.shape:
                raise libddp.ArgumentError(
                    f"{leaf_name(path)} of the optimizer's state has shape {jnp.shape(array)}, not "
                    f"{like.shape}. {remedy}"
                )
        return jax.tree.map(jnp.asarray, whole)


def as_mean(gradients: Any, terms: Terms) -> tuple[Any, Terms]:
    """An accumulated sum could overflow in the 16 bits of a parameter; the mean cannot."""
    if not terms.is_summed:
        return gradients, terms
    return jax.tree.map(lambda g: g / terms.weight, gradients), terms._replace(is_summed=False)
