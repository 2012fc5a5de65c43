"""Runs a function that was traced on whole arrays, on a rank's shards of them.

Element-wise operations work on the shards, and reductions over a whole array combine the ranks'
results. Every other operation gets whole arrays. So any function gives the right answer, and only
its cost depends on what it does.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from libddp import Communicator

from ._collectives import all_gather, psum

_ELEMENT_WISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp complex conj
    convert_element_type copy cos cosh div eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag
    integer_pow is_finite le log log1p logistic lt max min mul ne neg nextafter not or pow real
    reduce_precision rem round rsqrt select_n sign sin sinh sqrt square stop_gradient sub tan tanh
    xor""".split()  # noqa: SIM905
)
_RESHAPES = frozenset({"broadcast_in_dim", "reshape", "squeeze"})
_REDUCTIONS = frozenset({"reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum"})
_CALLS = frozenset(
    {"checkpoint", "closed_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2"}
)
_LABEL = "a sharded optimizer's operand"


class Place(NamedTuple):
    """This rank's elements of a flattened parameter. Choices are made by `leaf` alone, which is
    the same on all ranks."""

    leaf: int
    offset: int
    size: int


@dataclasses.dataclass
class Shard:
    values: jax.Array
    place: Place
    shape: tuple[int, ...]  # of the whole
    whole: jax.Array | None = None


@dataclasses.dataclass
class _Term:
    """This rank's term of a sum. Terms are added up before they travel, so that a norm over all
    leaves is one collective."""

    value: jax.Array
    whole: jax.Array | None = None


def cut(value: Any, place: Place) -> jax.Array:
    return jax.lax.slice(jnp.ravel(value), (place.offset,), (place.offset + place.size,))


def gather(shards: Sequence[Shard], comm: Communicator) -> list[jax.Array]:
    """Each byte is zero on all ranks but one, so a sum keeps the bits of any dtype."""

    def padded(shard: Shard) -> jax.Array:
        after = math.prod(shard.shape) - shard.place.offset - shard.place.size
        return jnp.pad(shard.values, (shard.place.offset, after)).view(np.uint8)

    sums = psum([padded(shard) for shard in shards], comm=comm, label=_LABEL)
    return [
        total.view(shard.values.dtype).reshape(shard.shape)
        for total, shard in zip(sums, shards, strict=True)
    ]


class Evaluator:
    """Values are Shards, _Terms, or arrays that are the same on all ranks."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm

    def run(self, function: Any, arguments: Sequence[Any]) -> list[Any]:
        """Takes a jaxpr, which may be closed."""
        jaxpr = getattr(function, "jaxpr", function)
        known = dict(zip(jaxpr.constvars, getattr(function, "consts", ()), strict=True))
        known.update(zip(jaxpr.invars, arguments, strict=True))

        def read(variable: Any) -> Any:
            return variable.val if isinstance(variable, Literal) else known[variable]

        for equation in jaxpr.eqns:
            with equation.ctx.manager:
                results = self._apply(equation, [read(each) for each in equation.invars])
            known.update(zip(equation.outvars, results, strict=True))
        return [read(each) for each in jaxpr.outvars]

    def placed(self, value: Any, place: Place | None) -> Any:
        """This rank's elements at a place, or without one the whole."""
        if place is None:
            return self._whole(value)
        if isinstance(value, Shard) and value.place.leaf == place.leaf:
            return value.values
        return cut(self._whole(value), place)

    def _whole(self, value: Any) -> Any:
        if not isinstance(value, Shard | _Term):
            return value
        if value.whole is None and isinstance(value, Shard):
            [value.whole] = gather([value], self._comm)
        elif value.whole is None and isinstance(value, _Term):
            value.whole = self._of_all(value.value).sum(dtype=value.value.dtype)
        return value.whole

    def _of_all(self, value: jax.Array) -> jax.Array:
        return all_gather(value, comm=self._comm, label=_LABEL)

    def _apply(self, equation: Any, operands: list[Any]) -> Sequence[Any]:
        name, settings = equation.primitive.name, equation.params
        if name in _CALLS:
            return self.run(settings.get("jaxpr") or settings["call_jaxpr"], operands)
        if any(isinstance(each, Shard | _Term) for each in operands):
            if name == "cond":
                return self._choose(settings["branches"], self._whole(operands[0]), operands[1:])
            if (result := self._apply_to_parts(equation, operands)) is not None:
                return [result]
        results = equation.primitive.bind(*map(self._whole, operands), **settings)
        return list(results) if equation.primitive.multiple_results else [results]

    def _apply_to_parts(self, equation: Any, operands: list[Any]) -> Any:
        """None if the operation needs whole arrays."""
        name, settings = equation.primitive.name, equation.params
        if name not in _ELEMENT_WISE | _RESHAPES | _REDUCTIONS:
            return None
        shape = equation.outvars[0].aval.shape
        shards = [each for each in operands if isinstance(each, Shard)]

        def bind(*arrays: Any, **changes: Any) -> Any:
            return equation.primitive.bind(*arrays, **settings | changes)

        if not shards:
            return (
                _Term(bind(*map(self._term_of, operands))) if name == "add" and not shape else None
            )
        first = next((each for each in shards if each.shape == shape), shards[0])
        if name in _REDUCTIONS:
            return None if shape else self._reduce(name, bind, first.values)
        if name in _RESHAPES:
            keeps_order = math.prod(shape) == math.prod(first.shape) and _keeps_order(equation)
            return Shard(first.values, first.place, shape) if keeps_order else None
        if first.shape != shape:
            return None
        parts = [self.placed(self._spread(each, shape), first.place) for each in operands]
        return Shard(bind(*parts), first.place, shape)

    def _spread(self, value: Any, shape: tuple[int, ...]) -> Any:
        if isinstance(value, Shard) and value.shape == shape:
            return value
        return jnp.broadcast_to(self._whole(value), shape)

    def _term_of(self, value: Any) -> Any:
        if isinstance(value, _Term):
            return value.value
        return value if self._comm.rank == 0 else jnp.zeros_like(value)

    def _reduce(self, name: str, bind: Callable[..., Any], values: jax.Array) -> Any:
        if name == "reduce_sum":
            return _Term(bind(values, axes=(0,)))
        if not values.size:
            values = jnp.full(1, _neutral(name, values.dtype), values.dtype)
        return bind(self._of_all(bind(values, axes=(0,))), axes=(0,))

    def _choose(self, branches: Sequence[Any], index: Any, operands: list[Any]) -> list[Any]:
        """A result is sharded if it is so in any branch."""
        places: dict[int, Place] = {}

        def results_of(branch: Any) -> list[Any]:
            # Copies, so that what a branch gathers does not outlive it.
            own = [dataclasses.replace(x) if isinstance(x, Shard | _Term) else x for x in operands]
            return self.run(branch, own)

        def find_places() -> None:
            for branch in branches:
                for i, result in enumerate(results_of(branch)):
                    if isinstance(result, Shard):
                        places.setdefault(i, result.place)

        def as_function(branch: Any) -> Callable[[], list[Any]]:
            return lambda: [self.placed(x, places.get(i)) for i, x in enumerate(results_of(branch))]

        jax.eval_shape(find_places)
        results = jax.lax.switch(index, [as_function(branch) for branch in branches])
        return [
            Shard(result, places[i], aval.shape) if i in places else result
            for i, (result, aval) in enumerate(zip(results, branches[0].out_avals, strict=True))
        ]


def _keeps_order(equation: Any) -> bool:
    if equation.primitive.name == "reshape":
        return equation.params["dimensions"] is None
    axes = list(equation.params.get("broadcast_dimensions", ()))
    return axes == sorted(axes)


def _neutral(name: str, dtype: Any) -> Any:
    is_least = name in ("reduce_min", "reduce_and")
    if jnp.issubdtype(dtype, jnp.floating):
        return math.inf if is_least else -math.inf
    if dtype == bool or name in ("reduce_and", "reduce_or"):  # noqa: E721
        return ~np.zeros((), dtype) if is_least else np.zeros((), dtype)
    return np.array(jnp.iinfo(dtype).max if is_least else jnp.iinfo(dtype).min, dtype)
