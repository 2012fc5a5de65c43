"""A built-in optimizer whose state the library keeps. handlers/built_in.c is its other half."""

import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import libddp

from . import _calls, _sets
from ._average import REPORT, Terms
from ._built_in import (
    BuiltIn,
    BuiltInState,
    Kept,
    Settings,
    difference,
    master_of,
    nothing,
    required,
)
from ._calls import wide
from ._sets import Declaration
from ._strategy import Strategy
from ._teams import Team
from ._updater import Outcome, Updater, applies, as_mean

_KINDS = {"sgd": 1, "adam": 2, "adamw": 3}
_TICKET = _sets.array([], np.uint32)

_numbers = itertools.count(1)
_gone: dict[int, list[int]] = {}  # by team: the owners of sets that the next load is to free


class HeldState(NamedTuple):
    steps: jax.Array
    ticket: jax.Array  # stands for the moments and masters, until the next update
    fingerprint: jax.Array  # with servers: of the parameters that go with their copy


class _Owned(NamedTuple):
    model: Declaration
    owner: int


def _fingerprint(arrays: Sequence[Any]) -> jax.Array:
    total: jax.Array = jnp.uint32(0)
    for i, array in enumerate(map(jnp.asarray, arrays)):
        # An update of zero turns -0 into 0.
        words = jnp.where(array == 0, 0, array).astype(wide(array.dtype))
        total += jax.lax.bitcast_convert_type(words, jnp.uint32).sum(dtype=jnp.uint32) * (2 * i + 1)
    return total


def _row(settings: Settings) -> list[float]:
    rate = 1.0 if callable(settings.learning_rate) else settings.learning_rate
    return [_KINDS[settings.kind], rate, *settings[2:]]


class HeldUpdater(Updater):
    def __init__(self, optimizer: BuiltIn, strategy: Strategy) -> None:
        super().__init__(optimizer, strategy)
        self._settings_for = optimizer._settings_for
        self._sets: dict[tuple[int, Declaration], _Owned] = {}

    def init(self, team: Team, params: Any) -> HeldState:
        return self._load(team, None, params)

    def update(
        self,
        team: Team,
        gradients: Any,
        state: HeldState,
        params: Any,
        terms: Terms,
        like: Any,
        extra: Mapping[str, Any],
    ) -> Outcome:
        model, owner = self._owned(team, required(params))
        old = [jnp.asarray(leaf) for leaf in model.chosen(params)]
        settings = self._settings(model, params)
        groups = list(dict.fromkeys(filter(None, settings))) or [Settings("sgd", 0.0, 0.0)]
        rates = [group.learning_rate for group in groups]
        claim = self._claim(state, old)
        schedules = [rate(state.steps) if callable(rate) else 1.0 for rate in rates]
        gradients, terms = as_mean(gradients, terms)
        attributes = (
            self.strategy.attribute(owner),
            _calls.floats("groups", itertools.chain.from_iterable(map(_row, groups))),
            _calls.integers("group_of", (groups.index(x) if x else -1 for x in settings)),
            *terms.attributes(),
        )
        operands = [
            *model.gradients(gradients, terms),
            terms.operand(),
            claim,
            jnp.array(schedules, jnp.float32),
            *(old if self.strategy.is_sharded else []),
        ]
        results = [*model.arrays(), REPORT, _TICKET]
        *new, report, ticket = _sets.call("train", team, model, attributes, operands, results)
        step = terms.step(report)
        changes = [
            jnp.where(applies(step), difference(after, before), 0)
            if each
            else jnp.zeros_like(before)
            for after, before, each in zip(new, old, settings, strict=True)
        ]
        steps = jnp.where(applies(step), optax.safe_increment(state.steps), state.steps)
        state = self._state(steps, ticket, optax.apply_updates(old, changes))
        return Outcome(model.replaced(jax.tree.map(jnp.zeros_like, params), changes), state, step)

    def gather(self, team: Team, state: HeldState, params: Any) -> BuiltInState:
        model, owner = self._owned(team, params)
        kept = self._kept(model, params)
        results = [
            _sets.array(leaf.shape, wide(leaf.dtype)) if is_kept else _sets.array([0], np.float32)
            for leaf, row in zip(model.leaves, kept, strict=True)
            for is_kept in row
        ]
        attributes = self.strategy.attribute(owner), _calls.integers("kept", np.ravel(kept))
        results.append(_sets.array([], np.int32))
        claim = self._claim(state)
        *arrays, updates = _sets.call("gather_state", team, model, attributes, [claim], results)
        empty = jax.tree.map(lambda _: nothing(), params)
        trees = [model.replaced(empty, arrays[i::3]) for i in range(3)]
        return BuiltInState(state.steps, updates, *trees)

    def load(self, team: Team, whole: Any, params: Any) -> HeldState:
        return self._load(team, self.checked(whole, params), params)

    def settle(self, team: Team, state: HeldState, params: Any) -> tuple[Any, HeldState]:
        model, owner = self._owned(team, params)
        claim, attributes = self._claim(state), (self.strategy.attribute(owner),)
        new = _sets.call("settle", team, model, attributes, [claim], model.arrays())
        return model.replaced(params, new), self._state(state.steps, state.ticket, new)

    def lost_workers(self, team: Team, state: HeldState, params: Any) -> jax.Array:
        """Padded with -1."""
        owner = self._owned(team, params).owner
        attributes = (self.strategy.attribute(owner),)
        results = [_sets.array([team.comm.size], np.int32)]
        return _sets.call(
            "lost_workers", team, Declaration((), ()), attributes, [self._claim(state)], results
        )[0]

    def _load(self, team: Team, whole: BuiltInState | None, params: Any) -> HeldState:
        model, owner = self._owned(team, params)
        values = [jnp.asarray(leaf) for leaf in model.chosen(params)]
        kept = self._kept(model, params)
        if whole is None:
            whole = BuiltInState(jnp.int32(0), jnp.int32(0), None, None, None)
            kept = [Kept(False, False, False)] * len(kept)
        trees: list[Any] = [tree if tree is None else model.chosen(tree) for tree in whole[2:]]
        arrays, empty = [], nothing()
        for i, (value, row) in enumerate(zip(values, kept, strict=True)):
            master, *moments = (
                tree[i].astype(wide(value.dtype)) if is_kept else empty
                for tree, is_kept in zip(trees, row, strict=True)
            )
            arrays += [master_of(value, master) if row.master else master, *moments]
        attributes = (
            self.strategy.attribute(owner),
            _calls.integers("kept", np.ravel(kept)),
            _calls.integers("gone", _gone.pop(team.number, [])),
        )
        operands = [*values, *arrays, whole.updates.astype(jnp.int32)]
        [ticket] = _sets.call("load_state", team, model, attributes, operands, [_TICKET])
        return self._state(whole.steps.astype(jnp.int32), ticket, values)

    def _owned(self, team: Team, params: Any) -> _Owned:
        model = _sets.declare(params)
        if (team.number, model) not in self._sets:
            owned = self._sets[team.number, model] = _Owned(model, next(_numbers))
            weakref.finalize(self, _forget, team.number, owned.owner)
        return self._sets[team.number, model]

    def _settings(self, model: Declaration, params: Any) -> list[Settings | None]:
        settings = self._settings_for(params)
        return [settings[leaf.position] for leaf in model.leaves]

    def _kept(self, model: Declaration, params: Any) -> list[Kept]:
        return list(map(Kept.of, self._settings(model, params), (x.dtype for x in model.leaves)))

    def _state(self, steps: jax.Array, ticket: jax.Array, values: Sequence[Any]) -> HeldState:
        return HeldState(steps, ticket, _fingerprint([] if self.strategy.is_sharded else values))

    def _claim(self, state: HeldState, values: Sequence[Any] | None = None) -> jax.Array:
        if not isinstance(state, HeldState):
            raise libddp.ArgumentError(
                f"The optimizer's state is a {type(state).__name__}. What gather_state gave must "
                "go through load_state."
            )
        is_edited: Any = False
        if values is not None and not self.strategy.is_sharded:
            is_edited = _fingerprint(values) != state.fingerprint
        return jnp.array([state.ticket, is_edited], jnp.uint32)


def _forget(team: int, owner: int) -> None:
    _gone.setdefault(team, []).append(owner)
