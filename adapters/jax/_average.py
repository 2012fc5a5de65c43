"""The primitive that takes gradients through libddp's buckets. handlers/gradients.c and step.c
are its other half."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

import libddp

from . import _calls, _handlers
from ._loss_scale import LossScale
from ._strategy import Strategy
from ._teams import Team

ClipBy: TypeAlias = float | Literal["value"]

_CLIP_KINDS = {2: 1, math.inf: 2, "value": 3}
_NAME_CHARACTERS = 120
REPORT = jax.core.ShapedArray((6,), np.int32)


class Step(NamedTuple):
    """What averaging found. It is the same on every rank."""

    norm: jax.Array  # the 2-norm of the mean gradient, unscaled and before clipping
    is_finite: jax.Array
    total_weight: jax.Array
    loss_scale: LossScale | None  # for the next step


class Clipping(NamedTuple):
    kind: int
    limit: float


def clipping(limit: float | None, by: ClipBy) -> Clipping:
    if not isinstance(by, int | float | str) or by not in _CLIP_KINDS:
        raise libddp.ArgumentError(f'clip_by is {by!r}. It must be 2, math.inf or "value".')
    if limit is None:
        return Clipping(0, 0.0)
    if not isinstance(limit, int | float | np.floating) or not limit >= 0:
        raise libddp.ArgumentError(f"clip is {limit!r}. It must be a plain number, 0 or more.")
    return Clipping(_CLIP_KINDS[by], float(limit))


@dataclasses.dataclass(frozen=True)
class _Average:
    team: Team
    names: str = dataclasses.field(repr=False)
    strategy: Strategy
    settings: _calls.Attributes


def as_weight(weight: ArrayLike | None) -> jax.Array:
    found = jnp.asarray(1 if weight is None else weight, jnp.float32)
    if found.shape:
        raise libddp.ArgumentError(f"weight has shape {found.shape}. Give one number for the rank.")
    return jax.lax.stop_gradient(found)


def leaf_name(path: Any) -> str:
    name = jax.tree_util.keystr(path, simple=True, separator=".") or "gradient"
    return name.encode("unicode_escape").decode()[-_NAME_CHARACTERS:]


def check_gradients(gradients: Any, scale: LossScale | None) -> None:
    for path, gradient in jax.tree_util.tree_leaves_with_path(gradients):
        dtype = jax.typeof(gradient).dtype
        if dtype.name not in _calls.FLOATS | _calls.COMPLEX and dtype != jax.dtypes.float0:
            raise TypeError(
                f"Gradient {leaf_name(path)} is {dtype.name}, but libddp averages "
                f"{', '.join(_calls.FLOATS)} and complex ones. Cast it, or use psum for integers."
            )
        if scale and dtype.name == "float16":
            raise TypeError(
                f"Gradient {leaf_name(path)} is float16, which would underflow when unscaled. "
                "Keep the parameters in float32, and cast them inside the loss."
            )


def _word(value: ArrayLike) -> jax.Array:
    return jax.lax.bitcast_convert_type(jnp.asarray(value, jnp.float32), jnp.int32)


class Terms(NamedTuple):
    """How one step's gradients are to be averaged."""

    weight: ArrayLike | None
    scale: LossScale | None
    clip: Clipping
    is_summed: bool = False  # the gradients are already multiplied by the weight

    @property
    def may_skip(self) -> bool:
        return self.weight is not None or self.scale is not None

    def operand(self) -> jax.Array:
        scale = self.scale
        counters = [scale.good_steps, scale.overflows] if scale else [0, 0]
        words = [_word(as_weight(self.weight)), _word(scale.scale if scale else 1), *counters]
        return jnp.stack([jnp.asarray(word, jnp.int32) for word in words])

    def attributes(self, reports: bool = True) -> _calls.Attributes:
        settings = _calls.floats("settings", [self.may_skip, reports, self.is_summed, *self.clip])
        if self.scale is None:
            return (settings,)
        rules = self.scale.rules
        factors = [rules.growth_factor, rules.backoff_factor, rules.min_scale, rules.max_scale]
        counts = [rules.growth_interval, rules.hysteresis, rules.is_static]
        return settings, _calls.floats("scaler", [*factors, *counts])

    def step(self, report: jax.Array) -> Step:
        norm, total_weight, next_scale = jax.lax.bitcast_convert_type(report[:3], jnp.float32)
        good_steps, overflows, is_finite = report[3:]
        scale = self.scale and LossScale(next_scale, good_steps, overflows, self.scale.rules)
        return Step(norm, is_finite != 0, total_weight, scale)


def average(
    gradients: Any, team: Team, terms: Terms, strategy: Strategy, *, reports: bool = True
) -> tuple[Any, Any]:
    """The mean gradients, and with `reports` the Step. Leaves of float0 pass through."""
    if not isinstance(terms.scale, LossScale | None):
        raise libddp.ArgumentError(f"loss_scale is {terms.scale!r}. Pass a libddp.jax.LossScale.")
    check_gradients(gradients, terms.scale)
    with_paths, structure = jax.tree_util.tree_flatten_with_path(gradients)
    leaves = [leaf for _, leaf in with_paths]
    chosen = [i for i, x in enumerate(leaves) if getattr(x, "dtype", None) != jax.dtypes.float0]
    arrays = [jnp.asarray(leaves[i]) for i in chosen]
    names = [leaf_name(with_paths[i][0]) for i in chosen]
    call = _Average(team, "\n".join(names), strategy, terms.attributes(reports))
    *results, report = _PRIMITIVE.bind(*arrays, terms.operand(), call=call)
    for i, result in zip(chosen, results, strict=True):
        leaves[i] = result
    return jax.tree.unflatten(structure, leaves), terms.step(report) if reports else None


def _shapes(*avals: Any, call: _Average) -> list[Any]:
    return [*avals[:-1], REPORT]


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, call: _Average) -> Sequence[Any]:
    avals: Sequence[Any] = ctx.avals_in[:-1]
    attributes = _calls.for_xla((call.strategy.attribute(), *call.settings))
    attributes["names"] = call.names + "\n"
    leaves = [_calls.elements(aval.dtype, aval.size) for aval in avals]
    # In place, so that the buckets are the only other copy. XLA copies what is still needed.
    return _calls.custom_call(ctx, _TARGET, call.team, operands, leaves, attributes, in_place=True)


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], *, call: _Average) -> Any:
    """A step for each member of the batch, which has its own weight, norm and scale."""
    size = next(a.shape[axis] for a, axis in zip(arrays, axes, strict=True) if axis is not None)
    batch = [batching.bdim_at_front(a, axis, size) for a, axis in zip(arrays, axes, strict=True)]
    results = jax.lax.map(lambda member: _PRIMITIVE.bind(*member, call=call), batch)
    return results, [0] * len(results)


def _refuse_derivative(*_: Any, call: _Average) -> NoReturn:
    raise NotImplementedError(
        "Averaged gradients cannot be differentiated again. Use libddp.jax.pmean(jax.grad(f)(x))."
    )


_TARGET = _handlers.register("average")
_PRIMITIVE = _calls.define("libddp_average", _shapes, _lower)
ad.primitive_jvps[_PRIMITIVE] = _refuse_derivative
batching.primitive_batchers[_PRIMITIVE] = _batch
