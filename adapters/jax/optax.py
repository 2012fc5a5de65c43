"""An Optax transformation that averages gradients over the ranks."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

import libddp

from ._average import ClipBy, Step, as_weight, average, check_gradients, clipping
from ._loss_scale import LossScale
from ._teams import team_of

__all__ = ["DistributedState", "distributed"]


class Accumulated(NamedTuple):
    """This rank's micro-batches since the last step."""

    calls: jax.Array
    weight: jax.Array
    gradients: Any  # each times its weight, in float32 or wider


class DistributedState(NamedTuple):
    inner: Any
    step: Step  # the last one
    applied: jax.Array  # whether the last update reached the optimizer
    accumulated: Accumulated | None

    @property
    def loss_scale(self) -> jax.Array:
        """What to multiply the loss by."""
        return self.step.loss_scale.scale if self.step.loss_scale else jnp.float32(1)


def _nothing_accumulated(like: Any) -> Accumulated:
    def zeros(array: Any) -> jax.Array:
        return jnp.zeros(jnp.shape(array), jnp.promote_types(jnp.result_type(array), jnp.float32))

    return Accumulated(jnp.int32(0), jnp.float32(0), jax.tree.map(zeros, like))


def _accumulate(so_far: Accumulated, gradients: Any, weight: jax.Array) -> Accumulated:
    def add(total: jax.Array, gradient: jax.Array) -> jax.Array:
        # An empty batch has a mean loss of NaN.
        return total + jnp.where(weight == 0, 0, weight * gradient).astype(total.dtype)

    totals = jax.tree.map(add, so_far.gradients, gradients)
    return Accumulated(so_far.calls + 1, so_far.weight + weight, totals)


def _either(condition: jax.Array, act: Any, state_otherwise: Any) -> Any:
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


def distributed(
    optimizer: optax.GradientTransformation | None = None,
    *,
    accumulate: int = 1,
    scaler: libddp.LossScaler | None = None,
    clip: float | None = None,
    clip_by: ClipBy = 2,
    comm: libddp.Communicator | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Gives the optimizer the mean of all ranks' gradients; without one, that is the update.

    `update` takes this rank's number of samples or tokens as `weight`. With `accumulate`, only
    every so many calls communicate and update. With `scaler`, multiply the loss by the state's
    `loss_scale`; a step that is not finite is then skipped. A step with no weight on any rank is
    always skipped. A call that does not update gives zeros and leaves the optimizer's state alone.
    """
    if not isinstance(accumulate, int) or accumulate < 1:
        raise libddp.ArgumentError(f"accumulate is {accumulate!r}. Give a whole number from 1.")
    inner = optax.with_extra_args_support(optimizer or optax.identity())
    limits = clipping(clip, clip_by)

    def init(params: Any) -> DistributedState:
        scale = None if scaler is None else LossScale.of(scaler)
        step = Step(jnp.float32(0), jnp.bool_(True), jnp.float32(0), scale)
        accumulated = _nothing_accumulated(params) if accumulate > 1 else None
        return DistributedState(inner.init(params), step, jnp.bool_(False), accumulated)

    def update(
        updates: Any,
        state: DistributedState,
        params: Any = None,
        *,
        weight: ArrayLike | None = None,
        **extra: Any,
    ) -> tuple[Any, DistributedState]:
        team, scale = team_of(comm), state.step.loss_scale

        def optimize(mean: Any, step: Step, may_skip: bool) -> tuple[Any, DistributedState]:
            def act() -> Any:
                return inner.update(mean, state.inner, params, **extra)

            applies = (step.total_weight > 0) & (step.is_finite | (scale is None))
            changes, inner_state = _either(applies, act, state.inner) if may_skip else act()
            accumulated = state.accumulated and _nothing_accumulated(updates)
            return changes, DistributedState(inner_state, step, applies, accumulated)

        if state.accumulated is None:
            mean, step = average(updates, team, weight, scale, limits)
            return optimize(mean, step, may_skip=weight is not None or scale is not None)

        check_gradients(updates, scale)
        totals = _accumulate(state.accumulated, updates, as_weight(weight))

        def finish() -> tuple[Any, DistributedState]:
            mean, step = average(
                totals.gradients, team, totals.weight, scale, limits, is_summed=True
            )
            mean = jax.tree.map(lambda m, like: m.astype(jnp.result_type(like)), mean, updates)
            return optimize(mean, step, may_skip=True)

        waiting = state._replace(applied=jnp.bool_(False), accumulated=totals)
        result: tuple[Any, DistributedState] = _either(totals.calls >= accumulate, finish, waiting)
        return result

    return optax.GradientTransformationExtraArgs(init, update)
