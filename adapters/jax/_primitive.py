"""The primitive behind every collective, and its rules. Ranks' blocks lie along the first axis."""

import dataclasses
import enum
import hashlib
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching, mlir

from . import _calls, _handlers
from ._teams import Team


class Kind(enum.IntEnum):
    BARRIER = 0
    ALLREDUCE = 1
    BROADCAST = 2
    ALLGATHER = 3
    REDUCE_SCATTER = 4
    ALLTOALL = 5
    PERMUTE = 6


class Op(enum.IntEnum):
    NONE = 0
    SUM = 1
    AVG = 2
    MIN = 4
    MAX = 5


@dataclasses.dataclass(frozen=True)
class Collective:
    team: Team
    kind: Kind
    origin: str  # the user's call, by which its derivatives are labelled
    label: str = ""
    op: Op = Op.NONE
    root: int = 0
    pairs: tuple[tuple[int, int], ...] = ()

    def partner(self, sends: bool) -> int:
        partners = dict(pair if sends else pair[::-1] for pair in self.pairs)
        return partners.get(self.team.comm.rank, -1)

    def derived(self, what: str, present: Sequence[bool], **changes: Any) -> "Collective":
        """Ranks may differentiate different calls, or different leaves of one. With these labels
        they then get a mismatch, and not the sum of unrelated arrays."""
        label = f"{what} of {self.origin}"
        if not all(present):
            label += f", leaves {digest(list(present))}"
        return dataclasses.replace(self, label=label, **changes)


def digest(value: object) -> str:
    return hashlib.blake2s(repr(value).encode(), digest_size=4).hexdigest()


def run(call: Collective, arrays: Sequence[Any]) -> list[jax.Array]:
    results: list[jax.Array] = _PRIMITIVE.bind(*arrays, call=call)
    if call.kind == Kind.PERMUTE and call.partner(sends=False) < 0:
        return _zeroed(results)
    return results


def _zeroed(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Unlike fresh zeros these depend on the arrays, so `grad` keeps the call on this rank too."""
    return [jax.lax.select(False, array, jnp.zeros_like(array)) for array in arrays]


def _shapes(*avals: Any, call: Collective) -> list[Any]:
    if call.kind == Kind.ALLGATHER:
        shapes = [(call.team.comm.size, *aval.shape) for aval in avals]
    else:
        shapes = [aval.shape[call.kind == Kind.REDUCE_SCATTER :] for aval in avals]
    return [
        jax.core.ShapedArray(shape, aval.dtype, aval.weak_type)
        for shape, aval in zip(shapes, avals, strict=True)
    ]


def _has_blocks(call: Collective) -> bool:
    return call.kind in (Kind.REDUCE_SCATTER, Kind.ALLTOALL)


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, call: Collective) -> Sequence[Any]:
    avals: Sequence[Any] = ctx.avals_in
    leaves = [_calls.elements(a.dtype, math.prod(a.shape[_has_blocks(call) :])) for a in avals]
    fields = [call.kind, call.op, call.root, call.partner(sends=True), call.partner(sends=False)]
    attributes: dict[str, Any] = {"collective": np.array(fields, np.int64)}
    label = call.label
    if call.kind == Kind.PERMUTE:
        label = f"{label or 'ppermute'}, pairs {digest(sorted(call.pairs))}"
    elif call.kind == Kind.ALLREDUCE and len(leaves) > 1:
        label = f"{label or 'tree'}, sizes and dtypes {digest(leaves)}"
    if label:
        attributes["label"] = label
    return _calls.custom_call(ctx, _TARGET, call.team, operands, leaves, attributes)


def _on_present(call: Collective, values: Sequence[Any], present: Sequence[bool]) -> list[Any]:
    """Runs the call on some of the values, and gives None for the others."""
    chosen = [value for value, is_present in zip(values, present, strict=True) if is_present]
    results = iter(run(call, chosen) if chosen else ())
    return [next(results) if is_present else None for is_present in present]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Collective) -> Any:
    if call.op in (Op.MIN, Op.MAX):
        raise NotImplementedError(
            f"p{call.op.name.lower()} has no derivative, as in jax.lax. Give it "
            "jax.lax.stop_gradient(x), or reduce the result of all_gather."
        )
    results = _PRIMITIVE.bind(*primals, call=call)
    present = [type(t) is not ad.Zero and t.dtype != jax.dtypes.float0 for t in tangents]
    # The transpose sees only these leaves, so it takes their choice from the origin.
    origin = call.origin if all(present) else f"{call.origin} {digest(present)}"
    found = _on_present(call.derived("tangent", present, origin=origin), tangents, present)
    return results, [
        ad.Zero(jax.typeof(result).to_tangent_aval()) if tangent is None else tangent
        for result, tangent in zip(results, found, strict=True)
    ]


def _transpose(cotangents: Sequence[Any], *inputs: Any, call: Collective) -> list[Any]:
    changes: dict[Kind, dict[str, Any]] = {
        Kind.BROADCAST: {"kind": Kind.ALLREDUCE, "op": Op.SUM, "root": 0},
        Kind.ALLGATHER: {"kind": Kind.REDUCE_SCATTER, "op": Op.SUM},
        Kind.REDUCE_SCATTER: {"kind": Kind.ALLGATHER, "op": Op.NONE},
        Kind.PERMUTE: {"pairs": tuple((to, source) for source, to in call.pairs)},
    }
    present = [
        type(cotangent) is not ad.Zero and ad.is_undefined_primal(primal)
        for cotangent, primal in zip(cotangents, inputs, strict=True)
    ]
    backward = call.derived("gradient", present, **changes.get(call.kind, {}))
    if backward.op != Op.NONE:
        check_reducible([c for c, used in zip(cotangents, present, strict=True) if used], backward)
    found = _on_present(backward, cotangents, present)
    if call.kind == Kind.BROADCAST and call.root != call.team.comm.rank:
        return [None if each is None else _zeroed([each])[0] for each in found]
    return found


def check_reducible(arrays: Sequence[Any], call: Collective) -> None:
    allowed = [*_calls.NUMBERS, *(() if call.op in (Op.MIN, Op.MAX) else _calls.COMPLEX)]
    for array in arrays:
        if array.dtype.name not in allowed:
            raise TypeError(
                f"libddp cannot take the {call.op.name.lower()} of {array.dtype.name} values. "
                f"Cast them to one of {', '.join(allowed)}."
            )


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], *, call: Collective) -> Any:
    """One call for the whole batch, whose axis lies at the same place on every rank."""
    before = int(_has_blocks(call))
    after = int(call.kind in (Kind.ALLGATHER, Kind.ALLTOALL))
    moved = [
        array if axis is None else jnp.moveaxis(array, axis, before)
        for array, axis in zip(arrays, axes, strict=True)
    ]
    return _PRIMITIVE.bind(*moved, call=call), [None if axis is None else after for axis in axes]


_TARGET = _handlers.register("collective")
_PRIMITIVE = _calls.define("libddp_collective", _shapes, _lower)
ad.primitive_jvps[_PRIMITIVE] = _jvp
ad.primitive_transposes[_PRIMITIVE] = _transpose
batching.primitive_batchers[_PRIMITIVE] = _batch
