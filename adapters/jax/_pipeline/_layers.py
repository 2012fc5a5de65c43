"""A sequential model as a list of functions, and its split into stages."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from libddp import ArgumentError, MismatchError
from libddp.pipeline import split_layers

Params = Mapping[str, Any]


class Layer(NamedTuple):
    """`apply(params[name], x)` gives the next layer's `x`. Layers with one name are tied."""

    apply: Callable[..., Any]
    name: str | None = None
    """With None, or a name that the parameters lack, `apply` gets an empty dict."""
    is_random: bool = False
    """Whether `apply` takes a PRNG key as its third argument: None if the call has none."""


def split_sequential(
    model: Any, params: Params, stages: int, costs: Sequence[float] | None = None
) -> list[list[Layer]]:
    """The most balanced stages of a flax.linen.Sequential, or of a list of layers.

    A layer is a `Layer` or a function of `x` alone. `costs` has a number for each; the default is
    the number of its parameters. Only the shapes of `params` are read.
    """
    layers = layers_of(model)
    if costs is None:
        leaves = [jax.tree.leaves(params.get(layer.name or "")) for layer in layers]
        costs = [sum(math.prod(leaf.shape) for leaf in each) for each in leaves]
    elif len(costs) != len(layers):
        raise ArgumentError(
            f"There are {len(costs)} costs for {len(layers)} layers. Give one each."
        )
    return [layers[part] for part in split_layers(costs, stages)]


def layers_of(model: Any) -> list[Layer]:
    if type(model).__name__ == "Sequential" and hasattr(model, "apply"):
        return _linen_layers(model.layers)
    if not isinstance(model, list | tuple) or not all(
        isinstance(layer, Layer) or callable(layer) for layer in model
    ):
        raise ArgumentError(
            f"The model is a {type(model).__name__}, which cannot be cut into stages. Pass a "
            "flax.linen.Sequential, or a list of libddp.jax.Layer and of functions of x."
        )
    return [f if isinstance(f, Layer) else Layer(functools.partial(_apply_plain, f)) for f in model]


def _apply_plain(function: Callable[[Any], Any], _: Any, x: Any) -> Any:
    return function(x)


def _linen_layers(layers: Sequence[Any]) -> list[Layer]:
    """Flax names a module by its first place, and spreads a tuple or dict over the arguments."""

    def apply(place: int, params: Any, x: Any, key: Any) -> Any:
        call = layers[place]
        if hasattr(call, "apply"):
            rngs = {} if key is None else {"params": key}  # Flax's fallback for every stream
            call = functools.partial(call.apply, {"params": params}, rngs=rngs)
        if place > 0 and isinstance(x, tuple):
            return call(*x)
        return call(**x) if place > 0 and isinstance(x, dict) else call(x)

    first_places: dict[int, int] = {}
    return [
        Layer(functools.partial(apply, i), f"layers_{first_places.setdefault(id(layer), i)}", True)
        for i, layer in enumerate(layers)
    ]


def read_stages(model: Any, params: Params, stages: int | None, ranks: int) -> list[list[Layer]]:
    if not isinstance(params, Mapping):
        raise ArgumentError(f"params is a {type(params).__name__}. Pass a dict by layers' names.")
    if not (isinstance(model, list) and model and all(isinstance(part, list) for part in model)):
        parts = split_sequential(model, params, ranks if stages is None else stages)
    elif stages in (None, len(model)):
        parts = [layers_of(part) for part in model]
    else:
        raise ArgumentError(f"The model is a list of {len(model)} stages, but stages is {stages}.")
    names = {layer.name for part in parts for layer in part}
    for name in params:
        if name not in names:
            raise ArgumentError(
                f"No layer has the name {name!r}, so those parameters would not be trained. For "
                "Flax, pass variables['params']."
            )
    return parts


def run_layers(layers: Sequence[Layer], first: int, params: Params, x: Any, key: Any) -> Any:
    """`first` is the first layer's place in the model, so that keys do not depend on the split."""
    for place, layer in enumerate(layers, first):
        arguments = [params.get(layer.name or "", {}), x]
        if layer.is_random:
            arguments.append(None if key is None else jax.random.fold_in(key, place))
        x = layer.apply(*arguments)
    return x


def name_arrays(tree: Any) -> str:
    arrays = [leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "shape")]
    return ", ".join(f"{array.dtype}{list(array.shape)}" for array in arrays) or "no array"


def check_shapes(parts: Sequence[Sequence[Layer]], params: Params, sample: Any) -> None:
    """Traces the whole model, and computes nothing."""
    key = jax.eval_shape(jax.random.key, 0)
    for stage, layers in enumerate(parts):
        try:
            sample = jax.eval_shape(functools.partial(run_layers, layers, 0), params, sample, key)
        except Exception as error:
            origin = f"stage {stage - 1}" if stage else "the sample"
            raise MismatchError(
                f"Stage {stage} cannot take {name_arrays(sample)} from {origin}: {error}"
            ) from error
