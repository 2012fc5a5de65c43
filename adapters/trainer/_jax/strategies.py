"""What differs between the data-parallel strategies and the pipeline."""

import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.interpreters.partial_eval import dce_jaxpr

import libddp
import libddp.jax
from libddp import ArgumentError, Communicator
from libddp.jax._calls import run_and_wait
from libddp.jax._pipeline._layers import Layer, layers_of
from libddp.jax.optax import distributed

from .._messages import largest
from .._metrics import Metrics
from .._operator import MicroBatch
from .._strategies import (
    deal_by_replica,
    pipeline_calls,
    strategy_and_staleness,
    waiting_for_the_cause,
)
from .models import cast, inputs_of, targets_of

if TYPE_CHECKING:
    from .operator import JaxOperator


def _updating(optimizer: Any) -> Any:
    def update(params: Any, state: Any, gradients: Any, **extra: Any) -> Any:
        updates, state = optimizer.update(gradients, state, params, **extra)
        return optax.apply_updates(params, updates), state

    return libddp.jax.jit(update)


@jax.jit
def _zeros(params: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, params)


@jax.jit
def _add_share(total: Any, gradients: Any, share: Any) -> Any:
    shares = jax.tree.map(lambda gradient: gradient * share, gradients)  # in float32 or wider
    return shares if total is None else jax.tree.map(jnp.add, total, shares)


class DataParallel:
    """Every rank has all parameters."""

    communicators: tuple[Communicator, ...] = ()
    has_outputs = True

    def __init__(self, operator: "JaxOperator") -> None:
        settings, self._comm = operator.settings, operator.comm
        name, staleness = strategy_and_staleness(settings, is_on_cpu=jax.default_backend() == "cpu")
        self._has_servers = name == "parameter_server"
        self.is_synchronous = staleness == 0
        self._optimizer = distributed(
            operator.optimizer,
            strategy=name,
            staleness=staleness,
            scaler=libddp.LossScaler() if settings.precision == "float16" else None,
            clip=settings.clip_norm,
            comm=self._comm,
        )
        self._update = _updating(self._optimizer)
        operator.params = libddp.jax.broadcast_parameters(operator.params, comm=self._comm)
        self._state = self._optimizer.init(operator.params)

    def loss_scale(self) -> Any:
        return self._state.loss_scale if self._state.step.loss_scale else np.float32(1)

    def train_step(self, operator: "JaxOperator", batches: Sequence[MicroBatch]) -> list[Metrics]:
        weight, mean, results = sum(part.weight for part in batches), None, []
        for place, part in enumerate(batches):
            operator._place_in_step = place
            gradients, metrics = operator.compute_gradients(part.batch)
            results.append(metrics)
            if len(batches) == 1:
                mean = gradients
            elif part.weight:  # a mean of nothing is often NaN
                mean = _add_share(mean, gradients, np.float32(part.weight / weight))
        operator.apply_gradients(_zeros(operator.params) if mean is None else mean, weight)
        return results

    def update(self, params: Any, gradients: Any, weight: float) -> Any:
        step = functools.partial(self._update, params, self._state, gradients, weight=float(weight))
        params, self._state = run_and_wait(step, self._comm)
        return params

    def validate(self, operator: "JaxOperator", batch: Any) -> Metrics:
        metrics: Metrics = operator._compiled_loss(operator.params, batch)
        return metrics

    def prepare_loader(self, loader: Iterable[Any]) -> None:
        pass

    def settle(self, params: Any) -> Any:
        params, self._state = self._optimizer.settle(self._state, params)
        return params

    def whole(self, params: Any) -> Any:
        return params

    def take(self, whole: Any) -> Any:
        if self._has_servers:
            state = self._optimizer.gather_state(self._state, whole)
            self._state = self._optimizer.load_state(state, whole)
        return whole

    def whole_state(self, params: Any) -> dict[str, Any]:
        state = self._optimizer.gather_state(self._state, params)
        return {"optimizer": state.inner, "scaler": state.step.loss_scale}

    def take_state(self, whole: dict[str, Any], params: Any) -> None:
        step = self._state.step._replace(loss_scale=whole["scaler"])
        state = self._state._replace(inner=whole["optimizer"], step=step)
        self._state = self._optimizer.load_state(state, params)

    def close(self) -> None:
        pass


class Pipelined:
    """A rank has only its stage's parameters."""

    is_synchronous = True

    def __init__(self, operator: "JaxOperator") -> None:
        settings, dtype = operator.settings, operator.compute_dtype
        if settings.precision == "float16":
            raise ArgumentError("JAX's pipeline has no loss scale. Use the precision 'bfloat16'.")
        if operator._overrides("compute_loss", "compute_gradients"):
            raise ArgumentError(
                "A pipeline runs the layers itself, and cannot call compute_loss or "
                "compute_gradients. Set model and loss_fn, or choose another strategy."
            )

        def narrowed(layer: Layer) -> Layer:
            return layer._replace(
                apply=lambda params, x, *key: layer.apply(*cast((params, x), dtype), *key)
            )

        def loss(outputs: Any, rows: Any) -> tuple[Any, Any]:
            return operator._score(outputs, targets_of(rows))["loss"], operator.weight_of(rows)

        layers = [narrowed(layer) if dtype else layer for layer in layers_of(operator.model)]
        self._pipeline = pipeline = libddp.jax.Pipeline(
            layers,
            operator.params,
            loss,
            micro_batches=settings.pipeline.micro_batches,
            stages=settings.pipeline.stages,
            schedule=settings.pipeline.schedule,
            comm=operator.comm,
        )
        self.communicators = pipeline.stage_comm, pipeline.replica_comm
        self.has_outputs = pipeline.stage == pipeline.stages - 1
        whole = libddp.jax.broadcast_parameters(operator.params, comm=operator.comm)
        operator.params = pipeline.scatter(whole)
        reaches = _reaches_other_layers(operator.optimizer, whole, operator.params.keys())
        if largest(operator.comm, "libddp.trainer optimizer", reaches):
            raise ArgumentError(
                "The optimizer combines the gradients of several layers, which lie on different "
                "stages. For a global norm, set the config's clip_norm instead."
            )
        self._update = _updating(operator.optimizer)
        self._state = operator.optimizer.init(operator.params)
        self._score = jax.jit(operator._score)

    def loss_scale(self) -> Any:
        return np.float32(1)

    def train_step(self, operator: "JaxOperator", batches: Sequence[MicroBatch]) -> list[Metrics]:
        pipeline, gradients, loss = self._pipeline, None, 0.0
        for call, (batch, goes_on) in enumerate(pipeline_calls(operator, batches)):
            with waiting_for_the_cause(self._pipeline.comm):
                loss, gradients = pipeline.value_and_grad(
                    operator.params,
                    inputs_of(batch),
                    batch,
                    key=operator._key_for(0, call),
                    clip=operator.settings.clip_norm,
                    accumulate=goes_on,
                )
        operator.apply_gradients(gradients, pipeline.last_weight)
        # The loss is that of all batches and replicas, so any weights give the right mean.
        return [{"loss": loss} if self.has_outputs else {} for _ in batches]

    def update(self, params: Any, gradients: Any, weight: float) -> Any:
        if weight:
            params, self._state = self._update(params, self._state, gradients)
        return params

    def validate(self, operator: "JaxOperator", batch: Any) -> Metrics:
        with waiting_for_the_cause(self._pipeline.comm):
            outputs = self._pipeline.predict(operator.params, inputs_of(batch))
        metrics: Metrics = {} if outputs is None else self._score(outputs, targets_of(batch))
        return metrics

    def prepare_loader(self, loader: Iterable[Any]) -> None:
        deal_by_replica(loader, self._pipeline.replica, self._pipeline.replicas)

    def settle(self, params: Any) -> Any:
        return params

    def whole(self, params: Any) -> Any:
        return self._pipeline.gather(params)

    def take(self, whole: Any) -> Any:
        return self._pipeline.scatter(whole)

    def whole_state(self, params: Any) -> dict[str, Any]:
        return {"optimizer": self._pipeline.gather(self._state), "scaler": None}

    def take_state(self, whole: dict[str, Any], params: Any) -> None:
        self._state = self._pipeline.scatter(whole["optimizer"])

    def close(self) -> None:
        self._pipeline.close()


def _reaches_other_layers(optimizer: Any, params: Any, own: Iterable[str]) -> bool:
    """Whether the updates of these layers depend on the gradients of others."""
    own = set(own)
    others = {name: tree for name, tree in params.items() if name not in own}

    def own_updates(others: Any, params: Any) -> Any:
        updates, _ = optimizer.update({**params, **others}, optimizer.init(params), params)
        return {name: updates[name] for name in own}

    jaxpr = jax.make_jaxpr(own_updates)(others, params).jaxpr
    _, is_used = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return any(is_used[: len(jax.tree.leaves(others))])
