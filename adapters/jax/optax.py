"""Optax optimizers that train on all ranks, by any strategy."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

import libddp
from libddp._strategies import StrategyName

from ._average import ClipBy, Step, Terms, as_weight, check_gradients, clipping
from ._built_in import BuiltIn, BuiltInState, adam, adamw, partition, sgd
from ._calls import run_and_wait, wide
from ._held import HeldUpdater
from ._loss_scale import LossScale
from ._sharded import ShardedUpdater
from ._strategy import Strategy, strategy_of
from ._teams import team_of
from ._updater import Updater, applies, either

__all__ = [
    "BuiltIn",
    "BuiltInState",
    "Distributed",
    "DistributedState",
    "adam",
    "adamw",
    "distributed",
    "partition",
    "sgd",
]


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
        return jnp.zeros(jnp.shape(array), wide(jnp.result_type(array)))

    return Accumulated(jnp.int32(0), jnp.float32(0), jax.tree.map(zeros, like))


def _accumulate(so_far: Accumulated, gradients: Any, weight: jax.Array) -> Accumulated:
    def add(total: jax.Array, gradient: jax.Array) -> jax.Array:
        # An empty batch has a mean loss of NaN.
        return total + jnp.where(weight == 0, 0, weight * gradient).astype(total.dtype)

    totals = jax.tree.map(add, so_far.gradients, gradients)
    return Accumulated(so_far.calls + 1, so_far.weight + weight, totals)


class _Programs:
    """An updater's rare calls, each compiled as a whole. So `init` never holds a whole state."""

    def __init__(self, updater: Updater, comm: libddp.Communicator | None) -> None:
        self._updater, self._comm = updater, comm
        self.is_synchronous = updater.strategy.staleness == 0
        self._compiled = jax.jit(
            lambda name, team, *trees: getattr(updater, name)(team, *trees), static_argnums=(0, 1)
        )

    def run(self, name: str, *trees: Any) -> Any:
        team = team_of(self._comm)
        if self._updater.strategy.gives_whole_gradients:
            return getattr(self._updater, name)(team, *trees)
        return run_and_wait(functools.partial(self._compiled, name, team, *trees), team.comm)


class Distributed(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """What `distributed` gives. All ranks call its methods."""

    _programs: _Programs

    def gather_state(self, state: DistributedState, params: Any) -> DistributedState:
        """The whole state, on every rank. It is the same for any strategy and number of ranks."""
        return state._replace(inner=self._programs.run("gather", state.inner, params))

    def load_state(self, whole: DistributedState, params: Any) -> DistributedState:
        """The state with which to train on from these parameters and what `gather_state` gave."""
        if not isinstance(whole, DistributedState):
            raise libddp.ArgumentError(
                f"The state is a {type(whole).__name__}. Pass what gather_state gave."
            )
        rest: DistributedState = jax.tree.map(jnp.asarray, whole._replace(inner=None))
        return rest._replace(inner=self._programs.run("load", whole.inner, params))

    def settle(self, state: DistributedState, params: Any) -> tuple[Any, DistributedState]:
        """With staleness, waits for all living workers, and gives them the same parameters and a
        state to go with those. Otherwise it gives back what it got."""
        if self._programs.is_synchronous:
            return params, state
        params, inner = self._programs.run("settle", state.inner, params)
        return params, state._replace(inner=inner)

    def lost_workers(self, state: DistributedState, params: Any) -> tuple[int, ...]:
        """With staleness, the ranks that have died while the others trained on. Local."""
        if self._programs.is_synchronous:
            return ()
        ranks = self._programs.run("lost_workers", state.inner, params).tolist()
        return tuple(rank for rank in ranks if rank >= 0)


def _updater_for(optimizer: optax.GradientTransformation | None, strategy: Strategy) -> Updater:
    if strategy.gives_whole_gradients:
        return Updater(optimizer or optax.identity(), strategy)
    if isinstance(optimizer, BuiltIn):
        return HeldUpdater(optimizer, strategy)
    if not strategy.is_sharded:
        raise libddp.ArgumentError(
            "A parameter server runs the optimizer itself, and so cannot take one of Optax's. Pass "
            "libddp.jax.optax's sgd, adam, adamw or partition, with nothing chained to it, or use "
            "the strategy 'byteps'."
        )
    if optimizer is None:
        raise libddp.ArgumentError(
            f"The strategy {strategy.name!r} shards an optimizer. Pass it as the first argument."
        )
    return ShardedUpdater(optimizer, strategy)


def distributed(
    optimizer: optax.GradientTransformation | None = None,
    *,
    strategy: StrategyName = "allreduce",
    staleness: int | None = 0,
    accumulate: int = 1,
    scaler: libddp.LossScaler | None = None,
    clip: float | None = None,
    clip_by: ClipBy = 2,
    comm: libddp.Communicator | None = None,
) -> Distributed:
    """Gives the optimizer the mean of all ranks' gradients; without one, that is the update.

    `strategy` says who sums and who updates. With a parameter server, a worker may be `staleness`
    updates ahead of the slowest, or with None any number.

    `update` takes this rank's number of samples or tokens as `weight`. With `accumulate`, only
    every so many calls communicate and update. With `scaler`, multiply the loss by the state's
    `loss_scale`; a step that is not finite is then skipped. A step with no weight on any rank is
    always skipped. A call that does not update gives zeros and leaves the optimizer's state alone.
    """
    if not isinstance(accumulate, int) or accumulate < 1:
        raise libddp.ArgumentError(f"accumulate is {accumulate!r}. Give a whole number from 1.")
    updater = _updater_for(optimizer, strategy_of(strategy, staleness))
    is_whole = updater.strategy.gives_whole_gradients
    programs, limits = _Programs(updater, comm), clipping(clip, clip_by)

    def init(params: Any) -> DistributedState:
        scale = None if scaler is None else LossScale.of(scaler)
        step = Step(jnp.float32(0), jnp.bool_(True), jnp.float32(0), scale)
        accumulated = _nothing_accumulated(params) if accumulate > 1 else None
        # Without shards, it joins no rank yet.
        inner = updater.optimizer.init(params) if is_whole else programs.run("init", params)
        return DistributedState(inner, step, jnp.bool_(False), accumulated)

    def update(
        updates: Any,
        state: DistributedState,
        params: Any = None,
        *,
        weight: ArrayLike | None = None,
        **extra: Any,
    ) -> tuple[Any, DistributedState]:
        scale = state.step.loss_scale

        def optimize(gradients: Any, terms: Terms) -> tuple[Any, DistributedState]:
            changes, inner, step = updater.update(
                team_of(comm), gradients, state.inner, params, terms, updates, extra
            )
            accumulated = state.accumulated and _nothing_accumulated(updates)
            return changes, DistributedState(inner, step, applies(step), accumulated)

        if state.accumulated is None:
            return optimize(updates, Terms(weight, scale, limits))

        check_gradients(updates, scale)
        totals = _accumulate(state.accumulated, updates, as_weight(weight))

        def finish() -> tuple[Any, DistributedState]:
            return optimize(totals.gradients, Terms(totals.weight, scale, limits, is_summed=True))

        waiting = state._replace(applied=jnp.bool_(False), accumulated=totals)
        result: tuple[Any, DistributedState] = either(totals.calls >= accumulate, finish, waiting)
        return result

    made = Distributed(init, update)
    made._programs = programs
    return made
