"""Between the whole model's trees and a stage's: parameters, and states that are made of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from libddp import ArgumentError, Communicator
from libddp._exchange import exchange
from libddp.pipeline._channel import Block, Parcel
from libddp.pipeline._grid import Grid

from ._layers import Layer, Params
from ._parcels import HostAllocator, pack, unpack


def share(comm: Communicator, root: int, tree: Any) -> Any:
    """The root's tree, of what `pack` takes, whose shapes the other ranks need not know."""
    own = pack(tree) if comm.rank == root else Parcel(None)
    sizes = [block.nbytes for block in own.blocks]
    description, sizes = exchange(comm, "libddp.jax pipeline", [own.description, sizes])[root]
    blocks = [Block(HostAllocator().allocate(size), size) for size in sizes]
    for place, block in enumerate(blocks):
        source = own.blocks[place] if comm.rank == root else block
        comm.broadcast(source.array, root, out=block.array, label="libddp.jax pipeline")
    return jax.tree.map(jnp.asarray, unpack(Parcel(description, blocks)))


def _has_keys(node: Any, names: Sequence[str]) -> bool:
    return isinstance(node, Mapping) and node.keys() == set(names)


def stages_by_name(parts: Sequence[Sequence[Layer]], params: Params) -> dict[str, list[int]]:
    names = [{layer.name for layer in part} for part in parts]
    return {name: [s for s, own in enumerate(names) if name in own] for name in sorted(params)}


class Trees:
    def __init__(self, grid: Grid, holders: dict[str, list[int]], params: Params) -> None:
        self._grid = grid
        self._holders = holders
        self._structures: dict[str, Any] = {
            name: jax.tree.structure(params[name]) for name in holders
        }
        self.names = [name for name, stages in holders.items() if grid.stage in stages]
        self.tied = {n: grid.among(holders[n]) for n in self.names if len(holders[n]) > 1}

    def check_own(self, params: Any) -> None:
        if not _has_keys(params, self.names):
            found = sorted(params) if isinstance(params, Mapping) else type(params).__name__
            raise ArgumentError(
                f"The parameters are {found}, but this stage has {self.names}. Pass what "
                "pipeline.scatter(params) gives."
            )

    def scatter(self, tree: Any) -> Any:
        whole = list(self._holders)

        def select() -> tuple[Any, dict[str, Any], None]:
            nodes, structure = jax.tree.flatten(tree, lambda node: _has_keys(node, whole))
            if not (count := sum(_has_keys(node, whole) for node in nodes)) and nodes:
                raise ArgumentError(
                    f"The tree has no dict with the keys {whole}. Pass the whole model's "
                    "parameters, or a state that is made of them."
                )
            own = [
                jax.tree.map(jnp.asarray, {name: node[name] for name in self.names})
                if _has_keys(node, whole)
                else node
                for node in nodes
            ]
            return (own, structure), {"call": f"scatter of {count} trees"}, None

        (nodes, structure), _ = self._grid.agree(select)
        with self._grid.failing_together():
            for node in nodes:
                for name in self.names if _has_keys(node, self.names) else ():
                    for comm in filter(None, (self._grid.replica_comm, self.tied.get(name))):
                        if comm.size > 1:
                            leaves, layer = jax.tree.flatten(node[name])
                            node[name] = jax.tree.unflatten(layer, share(comm, 0, leaves))
        return structure.unflatten(nodes)

    def gather(self, tree: Any) -> Any:
        def flatten() -> tuple[Any, dict[str, Any], None]:
            nodes, structure = jax.tree.flatten(tree, lambda node: _has_keys(node, self.names))
            places = [i for i, node in enumerate(nodes) if _has_keys(node, self.names)]
            if nodes and not places:
                self.check_own(tree)
            for node in (nodes[place] for place in places):
                for name in self.names:
                    if self._structures[name] != jax.tree.structure(node[name]):
                        raise ArgumentError(
                            f"The tree has another structure under {name!r} than the parameters, "
                            "so it cannot be gathered. Save each stage's by itself."
                        )
            return (nodes, structure, places), {"call": f"gather of {len(places)} trees"}, None

        (nodes, structure, places), _ = self._grid.agree(flatten)
        with self._grid.failing_together():
            for place in places:
                own, nodes[place] = nodes[place], {}
                for name, (stage, *_) in self._holders.items():
                    leaves = share(self._grid.stage_comm, stage, jax.tree.leaves(own.get(name)))
                    nodes[place][name] = self._structures[name].unflatten(leaves)
        return structure.unflatten(nodes)
