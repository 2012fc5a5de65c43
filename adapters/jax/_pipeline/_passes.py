"""A stage's compiled passes, and their use over one batch."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from libddp import ArgumentError
from libddp.pipeline._channel import Parcel
from libddp.pipeline._runner import read_weight

from .._calls import wide
from ._layers import Layer, Params, name_arrays, run_layers
from ._parcels import pack, unpack

LossFunction = Callable[[Any, Any], Any]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Saved:
    """A pullback without the parameters, which jit would copy for each micro-batch."""

    residuals: list[Any]
    structure: Any = dataclasses.field(metadata={"static": True})
    parameter_places: tuple[int | None, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, pullback: Any, params: Params) -> "_Saved":
        leaves, structure = jax.tree.flatten(pullback)
        known = {id(leaf): place for place, leaf in enumerate(jax.tree.leaves(params))}
        residuals = [leaf for leaf in leaves if id(leaf) not in known]
        return cls(residuals, structure, tuple(known.get(id(leaf)) for leaf in leaves))

    def pullback(self, params: Params) -> Any:
        own, rest = jax.tree.leaves(params), iter(self.residuals)
        leaves = [next(rest) if place is None else own[place] for place in self.parameter_places]
        return jax.tree.unflatten(self.structure, leaves)


def _is_inexact(leaf: Any) -> bool:
    return bool(jnp.issubdtype(jnp.result_type(leaf), jnp.inexact))


def _zeros(params: Params) -> Any:
    return jax.tree.map(lambda p: jnp.zeros(p.shape, wide(p.dtype)), params)


def _backward(saved: _Saved, params: Params, seeds: list[Any], sums: Any) -> tuple[Any, list[Any]]:
    of_params, of_inputs = saved.pullback(params)(seeds)
    return jax.tree.map(jnp.add, sums, of_params), of_inputs


class Stage:
    """JAX compiles each pass once for each shape of micro-batch."""

    def __init__(
        self, layers: Sequence[Layer], first: int, is_first: bool, loss_fn: LossFunction | None
    ) -> None:
        self._layers = layers
        self._first = first
        self._is_first = is_first
        self._loss_fn = loss_fn
        self.run = jax.jit(self._run, static_argnums=0)
        self.record = jax.jit(self._record, static_argnums=0)
        self.backward = jax.jit(_backward, donate_argnums=3)
        self.zeros = jax.jit(_zeros)

    def _run(self, to_loss: bool, params: Params, x: Any, targets: Any, key: Any, part: Any) -> Any:
        """The outputs, or the loss and its weight."""
        key = None if key is None else jax.random.fold_in(key, part)
        outputs = run_layers(self._layers, self._first, params, x, key)
        if not to_loss:
            return outputs
        assert self._loss_fn is not None
        found = self._loss_fn(outputs, targets)
        loss, weight = found if isinstance(found, tuple) and len(found) == 2 else (found, None)
        if not isinstance(loss, jax.Array) or loss.shape:
            raise ArgumentError(f"The loss is {name_arrays(loss)}. Return the micro-batch's mean.")
        return loss, weight

    def _record(self, to_loss: bool, params: Params, x: Any, *rest: Any) -> tuple[Any, _Saved]:
        """As `_run`. Gradients enter and leave as lists, of the leaves that are no integers."""
        leaves, structure = jax.tree.flatten(x)
        places = [i for i, leaf in enumerate(leaves) if _is_inexact(leaf) and not self._is_first]

        def run(params: Params, chosen: list[Any]) -> tuple[list[Any], Any]:
            given = dict(zip(places, chosen, strict=True))
            whole = jax.tree.unflatten(structure, [given.get(*each) for each in enumerate(leaves)])
            result = self._run(to_loss, params, whole, *rest)
            ends = [result[0]] if to_loss else filter(_is_inexact, jax.tree.leaves(result))
            return list(ends), result

        _, pullback, result = jax.vjp(run, params, [leaves[i] for i in places], has_aux=True)
        return result, _Saved.of(pullback, params)


def _take_rows(batch: Any, rows: slice) -> Any:
    return jax.tree.map(lambda leaf: leaf[rows] if np.ndim(leaf) else leaf, batch)


@dataclasses.dataclass
class JaxPasses:
    stage: Stage
    params: Params
    inputs: Any
    targets: Any
    key: Any
    first_part: int
    """Tells this replica's micro-batches from the others', for their keys."""
    has_loss: bool
    sums: Any
    """Of the gradients so far. None means that there is no backward pass."""
    outputs: list[Any] = dataclasses.field(default_factory=list)
    _saved: dict[int, tuple[_Saved, Any]] = dataclasses.field(default_factory=dict)
    _loss_sum: float = 0.0

    def _run(self, index: int, rows: slice, activations: Parcel | None, to_loss: bool) -> Any:
        x = _take_rows(self.inputs, rows) if activations is None else unpack(activations)
        targets = _take_rows(self.targets, rows) if to_loss else None
        arguments = to_loss, self.params, x, targets, self.key, self.first_part + index
        if self.sums is None:
            return self.stage.run(*arguments)
        result, saved = self.stage.record(*arguments)
        self._saved[index] = saved, result[0].dtype if to_loss else None
        return result

    def forward(self, index: int, rows: slice, activations: Parcel | None) -> Parcel:
        return pack(self._run(index, rows, activations, to_loss=False))

    def finish(self, index: int, rows: slice, activations: Parcel | None) -> float:
        result = self._run(index, rows, activations, self.has_loss)
        weight = float(rows.stop - rows.start)
        if not self.has_loss:
            self.outputs.append(result)
            return weight
        if result[1] is not None:
            weight = read_weight(result[1])
        if weight:
            self._loss_sum += weight * float(result[0])
        return weight

    def backward(self, index: int, gradients: Parcel | float) -> Parcel:
        saved, loss_dtype = self._saved.pop(index)
        if isinstance(gradients, Parcel):
            seeds = unpack(gradients)
        else:
            seeds = [np.asarray(gradients, loss_dtype)] if gradients else None
        if not seeds:
            return pack(None)
        self.sums, of_inputs = self.stage.backward(saved, self.params, seeds, self.sums)
        return pack(of_inputs)

    def loss_sum(self) -> float:
        return self._loss_sum

    def describe_inputs(self, rows: slice, activations: Parcel | None) -> str:
        own = _take_rows(self.inputs, rows) if activations is None else unpack(activations)
        return name_arrays(own)
