"""The primitive behind every call on a bucket set that holds parameters."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching, mlir

import libddp

from . import _calls, _handlers
from ._average import Terms, check_gradients, leaf_name
from ._teams import Team

_HANDLERS = (
    "places",
    "scatter",
    "publish",
    "load_state",
    "gather_state",
    "train",
    "settle",
    "lost_workers",
)


class Leaf(NamedTuple):
    position: int  # among all leaves of the tree
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


@dataclasses.dataclass(frozen=True)
class Declaration:
    """The floating-point leaves of a model. Flax's NNX gives `init` other paths than `update`, so
    the names are not compared."""

    leaves: tuple[Leaf, ...]
    names: tuple[str, ...] = dataclasses.field(compare=False, repr=False)

    def chosen(self, tree: Any) -> list[Any]:
        leaves = jax.tree.leaves(tree)
        return [leaves[leaf.position] for leaf in self.leaves]

    def replaced(self, tree: Any, values: Sequence[Any]) -> Any:
        leaves, structure = jax.tree.flatten(tree)
        for leaf, value in zip(self.leaves, values, strict=True):
            leaves[leaf.position] = value
        return jax.tree.unflatten(structure, leaves)

    def arrays(self) -> list[Any]:
        return [array(leaf.shape, leaf.dtype) for leaf in self.leaves]

    def gradients(self, tree: Any, terms: Terms) -> list[jax.Array]:
        """In the parameters' dtypes, which are the set's."""
        check_gradients(tree, terms.scale)
        given = jax.tree.leaves(tree)
        for leaf, name in zip(self.leaves, self.names, strict=True):
            shape = jnp.shape(given[leaf.position]) if leaf.position < len(given) else None
            if shape != leaf.shape:
                raise libddp.ArgumentError(
                    f"Parameter {name} has shape {leaf.shape}, but its gradient has {shape}. Pass "
                    "gradients and parameters of one structure."
                )
        found = [jnp.asarray(given[leaf.position], leaf.dtype) for leaf in self.leaves]
        check_gradients(self.replaced(tree, found), terms.scale)
        return found


def declare(params: Any) -> Declaration:
    leaves, names = [], []
    for position, (path, value) in enumerate(jax.tree_util.tree_leaves_with_path(params)):
        dtype: Any = jax.dtypes.canonicalize_dtype(getattr(value, "dtype", type(value)), True)
        if dtype.name in _calls.FLOATS:
            leaves.append(Leaf(position, np.shape(value), dtype))
            names.append(leaf_name(path))
        elif jnp.issubdtype(dtype, jnp.inexact):
            raise TypeError(
                f"Parameter {leaf_name(path)} is {dtype.name}, but this strategy holds only "
                f"{', '.join(_calls.FLOATS)}. Keep it in one of those, or use 'allreduce'."
            )
    if not leaves:
        raise libddp.ArgumentError("The parameters have no floating-point array to train.")
    return Declaration(tuple(leaves), tuple(names))


def array(shape: Sequence[int], dtype: Any) -> Any:
    return jax.core.ShapedArray(tuple(shape), np.dtype(dtype))


@dataclasses.dataclass(frozen=True)
class _Call:
    team: Team
    handler: str
    leaves: tuple[Leaf, ...] = dataclasses.field(repr=False)
    names: tuple[str, ...] = dataclasses.field(repr=False)
    attributes: _calls.Attributes = dataclasses.field(repr=False)
    results: tuple[Any, ...] = dataclasses.field(repr=False)


def call(
    handler: str,
    team: Team,
    model: Declaration,
    attributes: _calls.Attributes,
    operands: Sequence[Any],
    results: Sequence[Any],
) -> list[jax.Array]:
    asked = _Call(team, handler, model.leaves, model.names, attributes, tuple(results))
    found: list[jax.Array] = _PRIMITIVE.bind(*map(jnp.asarray, operands), call=asked)
    return found


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, call: _Call) -> Sequence[Any]:
    attributes = _calls.for_xla(call.attributes) | {"names": "\n".join(call.names) + "\n"}
    leaves = [_calls.elements(leaf.dtype, int(np.prod(leaf.shape))) for leaf in call.leaves]
    target, in_place = _TARGETS[call.handler], call.handler == "train"
    return _calls.custom_call(ctx, target, call.team, operands, leaves, attributes, in_place)


def _refuse_transformation(*_: Any, call: _Call) -> NoReturn:
    raise NotImplementedError(
        "An optimizer with a sharded strategy or a parameter server does not work under vmap or "
        "grad. Use the strategy 'allreduce', or move the update outside."
    )


_TARGETS = {name: _handlers.register(name) for name in _HANDLERS}
_PRIMITIVE = _calls.define("libddp_set", lambda *_, call: list(call.results), _lower)
ad.primitive_jvps[_PRIMITIVE] = _refuse_transformation
batching.primitive_batchers[_PRIMITIVE] = _refuse_transformation
