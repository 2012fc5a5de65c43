"""What the primitives share: dtypes, eager calls, and the call that handlers/call.h reads."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from libddp import Communicator

from . import _internals, _order
from ._jit import jit
from ._teams import Team, wait_for

FLOATS = {"float32": 1, "float64": 2, "float16": 3, "bfloat16": 4}
NUMBERS = FLOATS | {"int8": 5, "uint8": 6, "int32": 7, "int64": 8}
COMPLEX = {"complex64": "float32", "complex128": "float64"}


class Attribute(NamedTuple):
    """Numbers for a handler, in a form that JAX can hash."""

    name: str
    dtype: str
    values: tuple[float, ...]


Attributes: TypeAlias = tuple[Attribute, ...]


def integers(name: str, values: Iterable[int]) -> Attribute:
    return Attribute(name, "int64", tuple(map(int, values)))


def floats(name: str, values: Iterable[float]) -> Attribute:
    return Attribute(name, "float64", tuple(map(float, values)))


def for_xla(attributes: Attributes) -> dict[str, Any]:
    return {name: np.array(values, dtype) for name, dtype, values in attributes if values}


def wide(dtype: Any) -> Any:
    """The dtype in which values of this one are summed."""
    return jnp.promote_types(dtype, jnp.float32)


def elements(dtype: np.dtype[Any], count: int) -> tuple[int, int]:
    """As libddp's dtype and count. What it has no dtype for travels as pairs or as bytes."""
    if dtype.name in NUMBERS:
        return NUMBERS[dtype.name], count
    if dtype.name in COMPLEX:
        return NUMBERS[COMPLEX[dtype.name]], 2 * count
    return NUMBERS["uint8"], count * dtype.itemsize


def define(name: str, shapes: Callable[..., list[Any]], lowering: Callable[..., Any]) -> Primitive:
    """A primitive that runs in program order."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(
        lambda *avals, **params: (shapes(*avals, **params), _order.EFFECTS)
    )
    primitive.def_impl(functools.partial(_run_eagerly, primitive))
    for platform in ("cpu", "cuda"):
        mlir.register_lowering(primitive, lowering, platform=platform)
    return primitive


@functools.partial(jit, static_argnums=(0, 1))
def _compiled(primitive: Primitive, call: Any, *arrays: jax.Array) -> Any:
    return primitive.bind(*arrays, call=call)


def _run_eagerly(primitive: Primitive, *arrays: jax.Array, call: Any) -> Any:
    with jax.disable_jit(False):
        return _run_now(functools.partial(_compiled, primitive, call, *arrays), call.team.comm)


def run_and_wait(program: Callable[[], Any], comm: Communicator) -> Any:
    """Unless it is being traced, waits, so that a failure is raised by the line that caused it."""
    return _run_now(program, comm) if _internals.current_trace() is None else program()


def _run_now(program: Callable[[], Any], comm: Communicator) -> Any:
    try:
        results = program()
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if (own := _order.translated(error)) is error and isinstance(error, ValueError):
            raise
        _order.settle()
        raise own from None
    wait_for([comm])
    return results


def custom_call(
    ctx: mlir.LoweringRuleContext,
    target: str,
    team: Team,
    operands: Sequence[Any],
    leaves: Sequence[tuple[int, int]],
    attributes: Mapping[str, Any],
    in_place: bool = False,
) -> Sequence[Any]:
    attributes = {"team": np.array([team.number, team.comm.size], np.int64), **attributes}
    if leaves:
        attributes["leaves"] = np.array(leaves, np.int64).ravel()
    ctx.module_context.add_keepalive(team)
    rule = jax.ffi.ffi_lowering(
        target,
        has_side_effect=True,
        operand_output_aliases={i: i for i in range(len(leaves))} if in_place else None,
    )
    with_token = ctx.replace(
        avals_in=[*ctx.avals_in, _internals.TOKEN_TYPE],
        avals_out=[*ctx.avals_out, _internals.TOKEN_TYPE],
    )
    *results, token = rule(with_token, *operands, ctx.tokens_in.get(_order.ORDER), **attributes)
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({_order.ORDER: token})))
    return results
