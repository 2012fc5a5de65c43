"""Any Optax optimizer, on this rank's shards. handlers/shards.c moves them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import libddp

from . import _calls, _internals, _sets
from ._average import REPORT, Terms, leaf_name
from ._on_shards import Evaluator, Place, Shard, cut, gather
from ._sets import Declaration
from ._strategy import Strategy
from ._teams import Team
from ._updater import Outcome, Updater, applies, as_mean, either


class _Layout(NamedTuple):
    model: Declaration
    places: tuple[Place, ...]


class _Part(NamedTuple):
    """Which part of an array of the optimizer's state this rank keeps."""

    place: Place
    shape: tuple[int, ...]


def _map_parts(act: Callable[[Any, _Part], Any], state: Any, parts: Mapping[Any, _Part]) -> Any:
    return jax.tree.map_with_path(
        lambda path, x: act(x, parts[path]) if path in parts else x, state
    )


def _abstract(value: Any) -> Any:
    if isinstance(value, Shard):
        return jax.ShapeDtypeStruct(value.shape, value.values.dtype)
    return value


class ShardedUpdater(Updater):
    def __init__(self, optimizer: optax.GradientTransformation, strategy: Strategy) -> None:
        super().__init__(optimizer, strategy)
        self._layouts: dict[tuple[int, Declaration], _Layout] = {}

    def init(self, team: Team, params: Any) -> Any:
        return self._own(team, self.optimizer.init(params), params)

    def update(
        self,
        team: Team,
        gradients: Any,
        state: Any,
        params: Any,
        terms: Terms,
        like: Any,
        extra: Mapping[str, Any],
    ) -> Outcome:
        like = like if params is None else params
        layout = self._layout(team, like)
        parts = self._parts(layout, like)
        state_shards = self._as_shards(state, parts)
        gradients, terms = as_mean(gradients, terms)
        shards, report = self._scatter(
            team, layout, layout.model.gradients(gradients, terms), terms
        )

        def optimize(mean: Any, state: Any) -> Any:
            return self.optimizer.update(mean, state, params, **extra)

        def act() -> Any:
            given = layout.model.replaced(gradients, shards), state_shards
            trace = jax.make_jaxpr(optimize, return_shape=True)
            function, shapes = trace(*jax.tree.map(_abstract, given))
            evaluator = Evaluator(team.comm)
            results = evaluator.run(function, jax.tree.leaves(given))
            updates, new_state = jax.tree.unflatten(jax.tree.structure(shapes), results)
            new_state = jax.tree.map_with_path(
                lambda path, x: evaluator.placed(x, parts[path].place if path in parts else None),
                new_state,
            )
            # Each element of the update comes from one rank, and so has the same bits on all.
            own = list(map(evaluator.placed, layout.model.chosen(updates), layout.places))
            updates = layout.model.replaced(updates, self._publish(team, layout, own))
            return jax.tree.map(lambda x: evaluator.placed(x, None), updates), new_state

        step = terms.step(report)
        updates, state = either(applies(step), act, state) if terms.may_skip else act()
        return Outcome(updates, state, step)

    def gather(self, team: Team, state: Any, params: Any) -> Any:
        shards = self._as_shards(state, self._parts(self._layout(team, params), params))
        leaves, structure = jax.tree.flatten(shards)
        found = iter(gather([leaf for leaf in leaves if isinstance(leaf, Shard)], team.comm))
        return jax.tree.unflatten(
            structure, [next(found) if isinstance(x, Shard) else x for x in leaves]
        )

    def load(self, team: Team, whole: Any, params: Any) -> Any:
        return self._own(team, self.checked(whole, params), params)

    def _own(self, team: Team, whole: Any, params: Any) -> Any:
        parts = self._parts(self._layout(team, params), params)
        return _map_parts(lambda array, part: cut(array, part.place), whole, parts)

    def _layout(self, team: Team, params: Any) -> _Layout:
        """Collective the first time. Shapes depend on it, so it cannot wait for the program."""
        model = _sets.declare(params)
        if (team.number, model) not in self._layouts:
            results = [_sets.array([4], np.uint32)] * len(model.leaves)
            with _internals.outside_any_trace():
                found = _sets.call("places", team, model, (self.strategy.attribute(),), [], results)
                pairs = [np.asarray(words).view(np.uint64).tolist() for words in found]
            places = tuple(Place(i, *pair) for i, pair in enumerate(pairs))
            self._layouts[team.number, model] = _Layout(model, places)
        return self._layouts[team.number, model]

    def _parts(self, layout: _Layout, params: Any) -> dict[Any, _Part]:
        """By path, the arrays of the state that have a parameter's shape and end in its path."""
        paths = [path for path, _ in jax.tree_util.tree_leaves_with_path(params)]
        of_params = {
            paths[leaf.position]: _Part(place, leaf.shape)
            for leaf, place in zip(layout.model.leaves, layout.places, strict=True)
        }
        parts = {}
        state = jax.eval_shape(self.optimizer.init, params)
        for path, array in jax.tree_util.tree_leaves_with_path(state):
            endings = (of_params.get(path[start:]) for start in range(len(path) + 1))
            part = next((each for each in endings if each and each.shape == array.shape), None)
            if part and not jnp.issubdtype(array.dtype, jax.dtypes.extended):
                parts[path] = part
        return parts

    def _as_shards(self, state: Any, parts: Mapping[Any, _Part]) -> Any:
        shapes = {path: jnp.shape(x) for path, x in jax.tree_util.tree_leaves_with_path(state)}
        for path, part in parts.items():
            if shapes.get(path) != (part.place.size,):
                raise libddp.ArgumentError(
                    f"{leaf_name(path)} of the optimizer's state has shape {shapes.get(path)}, but "
                    f"this rank's shard has {part.place.size} elements. Pass the parameters that "
                    "init had, and the state that it gave on this rank. A saved state comes from "
                    "gather_state and goes through load_state."
                )
        return _map_parts(lambda x, part: Shard(jnp.asarray(x), *part), state, parts)

    def _attributes(self, layout: _Layout) -> _calls.Attributes:
        places = _calls.integers("places", (n for p in layout.places for n in (p.offset, p.size)))
        return self.strategy.attribute(), places

    def _scatter(
        self, team: Team, layout: _Layout, gradients: Sequence[jax.Array], terms: Terms
    ) -> tuple[list[Shard], jax.Array]:
        model, places = layout
        results = [_sets.array([p.size], g.dtype) for p, g in zip(places, gradients, strict=True)]
        attributes = *self._attributes(layout), *terms.attributes()
        operands = [*gradients, terms.operand()]
        *found, report = _sets.call(
            "scatter", team, model, attributes, operands, [*results, REPORT]
        )
        return list(map(Shard, found, places, (leaf.shape for leaf in model.leaves))), report

    def _publish(self, team: Team, layout: _Layout, own: Sequence[jax.Array]) -> list[jax.Array]:
        model, places = layout
        if all(x.dtype == leaf.dtype for x, leaf in zip(own, model.leaves, strict=True)):
            return _sets.call("publish", team, model, self._attributes(layout), own, model.arrays())
        # Updates that are wider than the parameters do not fit into the set.
        return gather(list(map(Shard, own, places, (x.shape for x in model.leaves))), team.comm)
