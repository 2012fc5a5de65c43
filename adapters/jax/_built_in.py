"""libddp's own SGD, Adam and AdamW, as Optax transformations that also describe themselves.

Under a sharded strategy or a parameter server the library runs them from that description.
Elsewhere Optax does, on a state of the same form.
"""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

import libddp

from ._average import leaf_name
from ._calls import wide

LearningRate: TypeAlias = float | Callable[[jax.Array], Any]


class Settings(NamedTuple):
    kind: Literal["sgd", "adam", "adamw"]
    learning_rate: LearningRate
    weight_decay: float
    momentum: float = 0.0
    nesterov: bool = False
    b1: float = 0.9
    b2: float = 0.999
    eps: float = 1e-8


class Kept(NamedTuple):
    """Which arrays of state a parameter has."""

    master: bool
    first_moment: bool
    second_moment: bool

    @classmethod
    def of(cls, settings: Settings | None, dtype: Any) -> Self:
        if settings is None:
            return cls(False, False, False)
        is_adam = settings.kind != "sgd"
        return cls(np.dtype(dtype).itemsize == 2, is_adam or settings.momentum != 0, is_adam)


class BuiltInState(NamedTuple):
    """The last three are trees like the parameters, with empty arrays for what is not kept."""

    steps: jax.Array  # for the schedules
    updates: jax.Array  # for Adam's bias correction; with staleness, those of all workers
    master: Any  # of 16-bit parameters
    first_moment: Any
    second_moment: Any


def nothing() -> jax.Array:
    return jnp.zeros(0, jnp.float32)


def master_of(parameter: jax.Array, master: jax.Array) -> jax.Array:
    """A parameter that was changed from outside replaces its master."""
    widened = parameter.astype(master.dtype)
    return jnp.where(master.astype(parameter.dtype) == parameter, master, widened)


def difference(new: jax.Array, old: jax.Array) -> jax.Array:
    """The update from one to the other. In float32 it is exact for 16-bit values."""
    return new.astype(wide(old.dtype)) - old.astype(wide(old.dtype))


def required(params: Any) -> Any:
    if params is None:
        raise libddp.ArgumentError(
            "libddp's built-in optimizers need the parameters: update(gradients, state, params)."
        )
    return params


def _update_leaf(
    settings: Settings, state: BuiltInState, gradient: Any, parameter: Any, *arrays: Any
) -> tuple[Any, ...]:
    master, first, second = arrays
    kept, rate = Kept.of(settings, parameter.dtype), settings.learning_rate
    value = master_of(parameter, master) if kept.master else parameter
    direction = jnp.asarray(gradient, value.dtype)
    if settings.weight_decay and settings.kind != "adamw":
        direction += settings.weight_decay * value
    if kept.second_moment:
        adam = optax.scale_by_adam(settings.b1, settings.b2, settings.eps)
        moments = optax.ScaleByAdamState(state.updates, first, second)
        direction, (_, first, second) = adam.update(direction, moments)
    elif kept.first_moment:
        momentum = optax.trace(settings.momentum, settings.nesterov)
        direction, (first,) = momentum.update(direction, optax.TraceState(first))
    if settings.weight_decay and settings.kind == "adamw":
        direction += settings.weight_decay * value
    change = -jnp.asarray(rate(state.steps) if callable(rate) else rate, value.dtype) * direction
    if kept.master:
        master = value + change
        # Unlike a pair of casts, which XLA may drop, this always rounds.
        bits = jnp.finfo(parameter.dtype)
        change = difference(jax.lax.reduce_precision(master, bits.nexp, bits.nmant), parameter)
    return change, master, first, second


class BuiltIn(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """One of libddp's own optimizers. It works with every strategy."""

    _settings_for: Callable[[Any], list[Settings | None]]
    """Each leaf's settings, or None for one that is not trained."""

    @classmethod
    def _of(cls, choose: Callable[[Any], list[Settings | None]]) -> Self:
        def settings_for(params: Any) -> list[Settings | None]:
            chosen = zip(choose(params), jax.tree_util.tree_leaves_with_path(params), strict=True)
            return [each if _is_trainable(*leaf) else None for each, leaf in chosen]

        def init(params: Any) -> BuiltInState:
            leaves, structure = jax.tree.flatten(params)
            rows = list(map(_init_leaf, settings_for(params), leaves))
            trees = [jax.tree.unflatten(structure, [row[i] for row in rows]) for i in range(3)]
            return BuiltInState(jnp.int32(0), jnp.int32(0), *trees)

        def update(updates: Any, state: BuiltInState, params: Any = None, **_: Any) -> Any:
            leaves, structure = jax.tree.flatten(required(params))
            columns = jax.tree.leaves(updates), leaves, *map(jax.tree.leaves, state[2:])
            rows = [
                (jnp.zeros_like(parameter), *arrays)
                if settings is None
                else _update_leaf(settings, state, gradient, jnp.asarray(parameter), *arrays)
                for settings, gradient, parameter, *arrays in zip(
                    settings_for(params), *columns, strict=True
                )
            ]
            changes, *trees = (
                jax.tree.unflatten(structure, [row[i] for row in rows]) for i in range(4)
            )
            return changes, BuiltInState(*map(optax.safe_increment, state[:2]), *trees)

        made = cls(init, update)
        made._settings_for = settings_for
        return made


def _is_trainable(path: Any, leaf: Any) -> bool:
    dtype = getattr(leaf, "dtype", type(leaf))
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(
            f"Parameter {leaf_name(path)} is complex, which libddp's built-in optimizers do not "
            "train. Keep its real and imaginary parts, or use Optax's optimizer."
        )
    return bool(jnp.issubdtype(dtype, jnp.floating))


def _init_leaf(settings: Settings | None, parameter: Any) -> tuple[jax.Array, ...]:
    if settings is None:
        return nothing(), nothing(), nothing()
    value = jnp.array(parameter, wide(jnp.result_type(parameter)))
    kept = Kept.of(settings, jnp.result_type(parameter))
    moments = (jnp.zeros_like(value) if is_kept else nothing() for is_kept in kept[1:])
    return value if kept.master else nothing(), *moments


def _for_each_leaf(name: str, prefix: Any, params: Any) -> list[Any]:
    """Takes a tree like the parameters, a prefix of one, or a function that gives either."""
    is_function = callable(prefix) and all(map(callable, jax.tree.leaves(prefix)))  # not a module
    tree = prefix(params) if is_function else prefix
    structure: Any = jax.tree.structure(tree)
    try:
        subtrees = structure.flatten_up_to(params)
    except ValueError as error:
        raise libddp.ArgumentError(f"{name} does not fit the parameters. {error}") from None
    pairs = zip(jax.tree.leaves(tree), subtrees, strict=True)
    return [value for value, subtree in pairs for _ in jax.tree.leaves(subtree)]


def _built_in(settings: Settings, mask: Any = None) -> BuiltIn:
    for name, value in settings._asdict().items():
        if name in ("kind", "nesterov") or (name == "learning_rate" and callable(value)):
            continue
        limit = 1 if name in ("b1", "b2") else math.inf
        if not isinstance(value, int | float | np.floating) or not 0 <= value < limit:
            raise libddp.ArgumentError(
                f"{name} is {value!r}. It must be a plain number, at least 0 and under {limit}"
                f"{', or a schedule' if name == 'learning_rate' else ''}."
            )
    if settings.nesterov and not settings.momentum:
        raise libddp.ArgumentError("nesterov needs a momentum above 0.")
    undecayed = settings._replace(weight_decay=0.0)
    return BuiltIn._of(
        lambda params: [
            settings if decays else undecayed
            for decays in _for_each_leaf("mask", True if mask is None else mask, params)
        ]
    )


def sgd(
    learning_rate: LearningRate,
    momentum: float | None = None,
    nesterov: bool = False,
    *,
    weight_decay: float = 0.0,
    mask: Any = None,
) -> BuiltIn:
    """As optax.sgd. The weight decay is added to the gradients of the leaves that `mask` picks."""
    return _built_in(Settings("sgd", learning_rate, weight_decay, momentum or 0.0, nesterov), mask)


def adam(
    learning_rate: LearningRate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    *,
    weight_decay: float = 0.0,
    mask: Any = None,
) -> BuiltIn:
    """As optax.adam. The weight decay is added to the gradients of the leaves that `mask` picks."""
    return _built_in(Settings("adam", learning_rate, weight_decay, b1=b1, b2=b2, eps=eps), mask)


def adamw(
    learning_rate: LearningRate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    *,
    weight_decay: float = 1e-4,
    mask: Any = None,
) -> BuiltIn:
    """As optax.adamw."""
    return _built_in(Settings("adamw", learning_rate, weight_decay, b1=b1, b2=b2, eps=eps), mask)


def partition(optimizers: Mapping[Hashable, BuiltIn | None], labels: Any) -> BuiltIn:
    """As optax.partition, for built-in optimizers. A label whose optimizer is None is frozen."""
    optimizers = dict(optimizers)
    for label, optimizer in optimizers.items():
        if not isinstance(optimizer, BuiltIn | None):
            raise libddp.ArgumentError(
                f"The optimizer for {label!r} is not built in. Use libddp.jax.optax's sgd, adam "
                "or adamw, or None; optax.partition takes any."
            )

    def choose(params: Any) -> list[Settings | None]:
        chosen = _for_each_leaf("labels", labels, params)
        if unknown := [label for label in chosen if label not in optimizers]:
            raise libddp.ArgumentError(
                f"The label {unknown[0]!r} has no optimizer. There are {list(optimizers)}."
            )
        found = {label: each._settings_for(params) for label, each in optimizers.items() if each}
        return [found[label][i] if label in found else None for i, label in enumerate(chosen)]

    return BuiltIn._of(choose)
