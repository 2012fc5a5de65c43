"""The operator for JAX."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import libddp.jax
from libddp import ArgumentError, Communicator, StateError

from .._metrics import Mean, Metrics, Sum
from .._operator import MicroBatch, Operator
from ..checkpoint import load_weights
from ..checkpoint._encode import encode
from .models import as_function, cast, inputs_of, targets_of
from .optimizers import optimizer_of
from .strategies import DataParallel, Pipelined

jax.tree_util.register_dataclass(Mean, ["value", "weight"], [])
jax.tree_util.register_dataclass(Sum, ["value"], [])


class JaxOperator(Operator):
    """Subclass it, and in `setup` set `params`, the loaders, and what you need of the following.

    Attributes:
        params: A pytree. All ranks start from rank 0's. In a pipeline it becomes the stage's part.
        model: A function of the parameters, the inputs and a key; a flax.linen module; or a list
            of libddp.jax.Layer. A pipeline needs the last, or a flax.linen.Sequential.
        loss_fn, metrics: Functions of outputs and targets.
        optimizer: Optax's or a built-in one, without `distributed`. The default is the config's.
    """

    params: Any = None
    model: Any = None
    loss_fn: Callable[[Any, Any], Any] | None = None
    metrics: Mapping[str, Callable[[Any, Any], Any]] = {}
    optimizer: Any = None

    def __init__(self, config: Any = None, *, comm: Communicator | None = None) -> None:
        self._strategy: DataParallel | Pipelined | None = None
        super().__init__(config, comm=libddp.jax.world() if comm is None else comm)
        if not jax.tree.leaves(self.params):
            raise ArgumentError(f"{type(self).__name__} has no params. Set self.params in setup().")
        if isinstance(self.optimizer, libddp.jax.optax.Distributed):
            raise ArgumentError(
                "The optimizer is already distributed. Set the plain one, and the strategy in the "
                "config."
            )
        self._rate: Any = math.nan
        if self.optimizer is None:
            self.optimizer, self._rate = optimizer_of(self.settings)
        if callable(self._rate):
            self._rate = jax.jit(self._rate)
        self._place_in_step = 0
        self._gradients = jax.jit(self._differentiate)
        self._compiled_loss = jax.jit(lambda params, batch: self._loss(params, batch, None))
        self.is_pipeline = self.settings.strategy == "pipeline"
        self._strategy = Pipelined(self) if self.is_pipeline else DataParallel(self)
        self.is_synchronous = self._strategy.is_synchronous
        self.counts_samples = self._strategy.has_outputs

    @property
    def compute_dtype(self) -> Any:
        """What the config's precision casts parameters and inputs to, or None."""
        return {"bfloat16": jnp.bfloat16, "float16": jnp.float16}.get(self.settings.precision)

    @property
    def loss_scale(self) -> Any:
        """What a `compute_gradients` of your own multiplies the loss by. It is 1 unless float16."""
        return self._open_strategy.loss_scale()

    @property
    def key(self) -> jax.Array:
        """This rank's PRNG key for the batch in `compute_gradients`. It survives a resume."""
        return self._key_for(self.comm.rank, self._place_in_step)

    # ---- For the user's subclass

    def compute_loss(self, params: Any, batch: Any, key: jax.Array | None) -> Any:
        """A batch's mean loss, or its metrics with one named "loss". The key is None in validation.

        It is compiled, so it must be pure. The parameters are already in the config's precision.
        """
        inputs = inputs_of(batch)
        inputs = cast(inputs, self.compute_dtype) if self.compute_dtype else inputs
        return self._score(as_function(self.model)(params, inputs, key), targets_of(batch))

    def compute_gradients(self, batch: Any) -> tuple[Any, Metrics]:
        """This rank's gradients of a batch's mean loss times `loss_scale`, and its metrics."""
        numbers = self._numbers(self.comm.rank, self._place_in_step)
        found: tuple[Any, Metrics] = self._gradients(self.params, batch, numbers, self.loss_scale)
        return found

    def apply_gradients(self, gradients: Any, weight: float) -> None:
        """Runs on all ranks once in each step, with the mean gradient of this rank's batches and
        their weight, which may be 0. Averages over the ranks, clips, and replaces `params`."""
        self.params = self._open_strategy.update(self.params, gradients, weight)

    def validate_batch(self, batch: Any) -> Metrics:
        return self._open_strategy.validate(self, batch)

    # ---- For whoever drives it

    def get_parameters(self) -> dict[str, Any]:
        """Collective. The whole model as NumPy arrays, named by their paths with dots between."""
        self.settle()
        return _by_name(self._open_strategy.whole(self.params))

    def set_parameters(self, parameters: Mapping[str, Any]) -> None:
        self.settle()
        whole = load_weights(self._open_strategy.whole(self.params), parameters)
        self.params = self._open_strategy.take(whole)

    def close(self) -> None:
        """Leaves the whole model in `params`. All ranks call it."""
        super().close()
        strategy, self._strategy = self._strategy, None
        if strategy is not None:
            if not self.comm.closed and not self.comm.failure():
                self.params = strategy.whole(self.params)
            strategy.close()

    # ---- For the loop and the strategies

    @property
    def _open_strategy(self) -> DataParallel | Pipelined:
        if self._strategy is None:
            raise StateError("This operator is closed, or still in setup().")
        return self._strategy

    def train_step(self, batches: Sequence[MicroBatch]) -> Sequence[Metrics]:
        return self._open_strategy.train_step(self, batches)

    def validation_step(self, batch: Any) -> Metrics:
        if batch is None:  # a pipeline's replica that has run out still takes part
            return self._open_strategy.validate(self, None)
        return self.validate_batch(batch)

    def prepare_loader(self, loader: Iterable[Any]) -> None:
        self._open_strategy.prepare_loader(loader)

    def training_state(self) -> dict[str, Any]:
        return {
            name: _by_name(tree)
            for name, tree in self._open_strategy.whole_state(self.params).items()
        }

    def load_training_state(self, state: dict[str, Any]) -> None:
        whole = self._open_strategy.whole_state(self.params)
        whole["optimizer"] = load_weights(whole["optimizer"], state["optimizer"])
        if whole["scaler"] and state["scaler"]:
            whole["scaler"] = load_weights(whole["scaler"], state["scaler"])
        self._open_strategy.take_state(whole, self.params)

    def settle(self) -> None:
        self.params = self._open_strategy.settle(self.params)

    def learning_rate(self) -> float:
        return float(self._rate(self.steps) if callable(self._rate) else self._rate)

    def communicators(self) -> list[Communicator]:
        return [self.comm, *(self._strategy.communicators if self._strategy else ())]

    def _score(self, outputs: Any, targets: Any) -> dict[str, Any]:
        """The results of `loss_fn` and `metrics`."""
        if self.loss_fn is None:
            raise StateError(
                f"{type(self).__name__} has no loss_fn. Set one in setup(), or override "
                "compute_loss."
            )
        outputs = cast(outputs, jnp.float32) if self.compute_dtype else outputs
        found = _as_metrics(self.loss_fn(outputs, targets))
        return found | {name: measure(outputs, targets) for name, measure in self.metrics.items()}

    def _key_for(self, rank: int, place: int) -> jax.Array:
        key: jax.Array = _key_of(self._numbers(rank, place))
        return key

    def _overrides(self, *names: str) -> bool:
        return any(getattr(type(self), name) is not getattr(JaxOperator, name) for name in names)

    def _numbers(self, rank: int, place: int) -> Any:
        """A step's seed, which is cheaper to make here than by JAX's calls."""
        entropy = np.random.SeedSequence([self.settings.seed, self.steps, rank, place])
        return entropy.generate_state(2)

    def _loss(self, params: Any, batch: Any, key: jax.Array | None) -> dict[str, Any]:
        params = cast(params, self.compute_dtype) if self.compute_dtype else params
        return _as_metrics(self.compute_loss(params, batch, key))

    def _differentiate(self, params: Any, batch: Any, numbers: Any, scale: Any) -> Any:
        def scaled(params: Any) -> Any:
            metrics = self._loss(params, batch, _key_of(numbers))
            return metrics["loss"] * scale, metrics

        return jax.grad(scaled, has_aux=True)(params)


def _by_name(tree: Any) -> dict[str, Any]:
    """The names by which `load_weights` knows them."""
    return {name: np.array(array) for name, array in encode(tree, "state").arrays.items()}


def _key_of(numbers: Any) -> Any:
    return jax.random.wrap_key_data(numbers, impl="threefry2x32")


def _as_metrics(found: Any) -> dict[str, Any]:
    metrics = dict(found) if isinstance(found, Mapping) else {"loss": found}
    loss = metrics.get("loss")
    if getattr(loss, "shape", None) != ():
        shown = f"shape {loss.shape}" if isinstance(loss, jax.Array) else repr(loss)
        raise ArgumentError(
            f"The loss has {shown}. Return the batch's mean, alone or under 'loss' in a dict."
        )
    return metrics
