"""How a batch reaches a JAX model."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from libddp import ArgumentError
from libddp.jax._pipeline._layers import layers_of, run_layers

Model = Callable[[Any, Any, Any], Any]


def inputs_of(batch: Any) -> Any:
    if not isinstance(batch, list | tuple):
        return batch
    return batch[0] if len(batch) <= 2 else tuple(batch[:-1])


def targets_of(batch: Any) -> Any:
    return batch[-1] if isinstance(batch, list | tuple) else batch


def as_function(model: Any) -> Model:
    """Of the parameters, the inputs and a key."""
    if isinstance(model, list | tuple):
        return functools.partial(run_layers, layers_of(model), 0)
    if hasattr(model, "apply"):  # Flax's linen, in which "params" stands in for every stream
        return lambda params, inputs, key: model.apply(
            {"params": params}, inputs, rngs={} if key is None else {"params": key}
        )
    if not callable(model):
        raise ArgumentError(
            f"The model is a {type(model).__name__}. Set a function of (params, inputs, key), a "
            "flax.linen module or a list of layers in setup(), or override compute_loss."
        )
    function: Model = model
    return function


def cast(tree: Any, dtype: Any) -> Any:
    """Only floating-point arrays change."""

    def one(leaf: Any) -> Any:
        is_float = hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)
        return leaf.astype(dtype) if is_float else leaf

    return jax.tree.map(one, tree)
