"""jit for programs with collectives, on JAX's fast path.

JAX calls a program that has effects through Python, at a cost for every array. Here a primitive
without effects seals the program, and the token that orders it is an ordinary argument and result.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive, jaxpr_as_fun
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

import libddp

from . import _internals, _order

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _evaluate(program: Jaxpr, operands: Sequence[Any]) -> list[Any]:
    return list(jaxpr_as_fun(ClosedJaxpr(program, operands))())


def _lower(ctx: mlir.LoweringRuleContext, token: Any, *operands: Any, program: Jaxpr) -> list[Any]:
    if _internals.device_count(ctx) > 1:
        raise libddp.ArgumentError(f"A program for several devices cannot use {_order.ORDER!r}.")
    inside = ctx.replace(
        avals_in=ctx.avals_in[1:],
        avals_out=ctx.avals_out[1:],
        tokens_in=mlir.TokenSet({_order.ORDER: stablehlo.create_token()}),
    )
    # A program starts when all its arguments are ready, and its results are ready when it ends.
    return [token, *mlir.lower_fun(lambda *arrays: _evaluate(program, arrays))(inside, *operands)]


_sealed = Primitive("libddp_sealed")
_sealed.multiple_results = True
_sealed.def_abstract_eval(lambda token, *_, program: [token, *(v.aval for v in program.outvars)])
mlir.register_lowering(_sealed, _lower)


def _seal(call: Callable[[], Any], token: Any) -> tuple[Any, Any]:
    """The next token and the result. With other effects or none, the order is left to JAX."""
    traced, shapes = jax.make_jaxpr(call, return_shape=True)()
    if traced.effects != _order.EFFECTS:
        return None, call()
    token, *results = _sealed.bind(token, *traced.consts, program=traced.jaxpr)
    return token, jax.tree.unflatten(jax.tree.structure(shapes), results)


def jit(
    function: Callable[Arguments, Result],
    *,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Sequence[str] | None = None,
    donate_argnums: int | Sequence[int] | None = None,
    donate_argnames: str | Sequence[str] | None = None,
) -> Callable[Arguments, Result]:
    """As jax.jit, with the same order of collectives, but several times as quick to call."""
    options: dict[str, Any] = {
        "static_argnums": static_argnums,
        "static_argnames": static_argnames,
        "donate_argnums": donate_argnums,
        "donate_argnames": donate_argnames,
    }
    plain: Callable[Arguments, Result] = jax.jit(function, **options)

    @functools.partial(jax.jit, **options)
    @functools.wraps(function)
    def sealed(*args: Any, _libddp_token: Any, **kwargs: Any) -> tuple[Any, Any]:
        return _seal(lambda: plain(*args, **kwargs), _libddp_token)

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if _internals.current_trace() is not None or _internals.is_jit_disabled():
            return plain(*args, **kwargs)
        result: Result
        try:
            token, result = sealed(
                *args, _libddp_token=_internals.token_array(_order.ORDER), **kwargs
            )
        except ValueError as error:  # as which the fast path raises a program's failure
            if _order.translated(error) is error:
                raise
            raise jax.errors.JaxRuntimeError(str(error)) from None
        if token is not None:
            _internals.set_token_array(_order.ORDER, token)
        return result

    return call
