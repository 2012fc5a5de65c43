"""The collectives, on pytrees, with the arguments of their namesakes in jax.lax."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

import libddp
from libddp import Communicator

from . import _primitive
from ._primitive import Collective, Kind, Op
from ._teams import next_place, team_of

Tree = TypeVar("Tree")
_LABEL_BYTES = 160  # leaves the handler room for what derivatives add


def _describe(
    name: str, kind: Kind, comm: Communicator | None, label: str | None, **fields: Any
) -> Collective:
    if label is not None and (not isinstance(label, str) or len(label.encode()) > _LABEL_BYTES):
        raise libddp.ArgumentError(
            f"label is {label!r}. It must be a string of at most {_LABEL_BYTES} bytes."
        )
    team = team_of(comm)
    return Collective(team, kind, label or f"{name} {next_place(team)}", label or "", **fields)


def _is_key(array: jax.Array) -> bool:
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def _check_movable(array: jax.Array) -> None:
    dtype = array.dtype
    if jnp.issubdtype(dtype, jax.dtypes.extended) or jax.dtypes.itemsize_bits(dtype) % 8:
        raise TypeError(
            f"libddp cannot move {dtype.name} values, since XLA does not store each in bytes of "
            "its own. Cast them to a wider dtype."
        )


def _apply(
    call: Collective,
    tree: Tree,
    before: Callable[[jax.Array], jax.Array] = lambda array: array,
    after: Callable[[jax.Array], jax.Array] = lambda array: array,
) -> Tree:
    leaves, structure = jax.tree.flatten(tree)
    if not leaves:
        return tree
    given = [before(jnp.asarray(leaf)) for leaf in leaves]
    if call.op == Op.NONE:
        arrays = [jax.random.key_data(array) if _is_key(array) else array for array in given]
        for array in arrays:
            _check_movable(array)
    else:
        arrays = given
        _primitive.check_reducible(arrays, call)
    results = [
        jax.random.wrap_key_data(result, impl=jax.random.key_impl(x)) if _is_key(x) else result
        for x, result in zip(given, _primitive.run(call, arrays), strict=True)
    ]
    found: Tree = jax.tree.unflatten(structure, map(after, results))
    return found


def _countable(array: jax.Array) -> jax.Array:
    return array.astype(jnp.int32) if array.dtype == bool else array


def psum(x: Tree, *, comm: Communicator | None = None, label: str | None = None) -> Tree:
    """The sum over the ranks. Booleans are counted."""
    return _apply(_describe("psum", Kind.ALLREDUCE, comm, label, op=Op.SUM), x, _countable)


def pmean(x: Tree, *, comm: Communicator | None = None, label: str | None = None) -> Tree:
    """The mean over the ranks. Integers and booleans give floats."""

    def inexact(array: jax.Array) -> jax.Array:
        is_exact = array.dtype == bool or jnp.issubdtype(array.dtype, jnp.integer)
        return array / 1 if is_exact else array

    return _apply(_describe("pmean", Kind.ALLREDUCE, comm, label, op=Op.AVG), x, inexact)


def _extreme(op: Op, x: Tree, comm: Communicator | None, label: str | None) -> Tree:
    call = _describe(f"p{op.name.lower()}", Kind.ALLREDUCE, comm, label, op=op)
    arrays = jax.tree.map(jnp.asarray, x)
    found = _apply(call, arrays, lambda a: a.astype(jnp.uint8) if a.dtype == bool else a)
    result: Tree = jax.tree.map(lambda a, b: b != 0 if a.dtype == bool else b, arrays, found)
    return result


def pmax(x: Tree, *, comm: Communicator | None = None, label: str | None = None) -> Tree:
    """The greatest value over the ranks. It has no derivative."""
    return _extreme(Op.MAX, x, comm, label)


def pmin(x: Tree, *, comm: Communicator | None = None, label: str | None = None) -> Tree:
    """The least value over the ranks. It has no derivative."""
    return _extreme(Op.MIN, x, comm, label)


def _axis(name: str, axis: int, count: int) -> int:
    if not -count <= operator.index(axis) < count:
        raise libddp.ArgumentError(f"{name} is {axis}, but there are {count} axes to choose from.")
    return axis % count


def _split(array: jax.Array, name: str, axis: int, size: int, tiled: bool) -> jax.Array:
    """Puts a block for each rank along a first axis."""
    axis = _axis(name, axis, array.ndim)
    length = array.shape[axis]
    if length % size if tiled else length != size:
        need = "a multiple of the number of ranks" if tiled else "the number of ranks, unless tiled"
        raise libddp.ArgumentError(
            f"Axis {axis} of shape {array.shape} is split among {size} ranks. Its length must be "
            f"{need}."
        )
    if tiled:
        array = array.reshape(*array.shape[:axis], size, length // size, *array.shape[axis + 1 :])
    return jnp.moveaxis(array, axis, 0)


def _join(blocks: jax.Array, name: str, axis: int, tiled: bool) -> jax.Array:
    axis = _axis(name, axis, blocks.ndim - tiled)
    array = jnp.moveaxis(blocks, 0, axis)
    return jax.lax.collapse(array, axis, axis + 2) if tiled else array


def all_gather(
    x: Tree,
    *,
    axis: int = 0,
    tiled: bool = False,
    comm: Communicator | None = None,
    label: str | None = None,
) -> Tree:
    """All ranks' arrays, stacked along a new axis, or with `tiled` joined along an old one."""
    for leaf in jax.tree.leaves(x):
        _axis("axis", axis, jnp.ndim(leaf) + (not tiled))
    call = _describe("all_gather", Kind.ALLGATHER, comm, label)
    return _apply(call, x, after=lambda blocks: _join(blocks, "axis", axis, tiled))


def psum_scatter(
    x: Tree,
    *,
    scatter_dimension: int = 0,
    tiled: bool = False,
    comm: Communicator | None = None,
    label: str | None = None,
) -> Tree:
    """This rank's block of the sum. Without `tiled` the axis has one entry a rank, and goes."""
    call = _describe("psum_scatter", Kind.REDUCE_SCATTER, comm, label, op=Op.SUM)
    size = call.team.comm.size
    return _apply(
        call,
        x,
        lambda a: _split(_countable(a), "scatter_dimension", scatter_dimension, size, tiled),
    )


def all_to_all(
    x: Tree,
    split_axis: int,
    concat_axis: int,
    *,
    tiled: bool = False,
    comm: Communicator | None = None,
    label: str | None = None,
) -> Tree:
    """Deals `split_axis` out to the ranks, and lines up what they sent along `concat_axis`."""
    for leaf in jax.tree.leaves(x):
        _axis("concat_axis", concat_axis, jnp.ndim(leaf))
    call = _describe("all_to_all", Kind.ALLTOALL, comm, label)
    return _apply(
        call,
        x,
        lambda array: _split(array, "split_axis", split_axis, call.team.comm.size, tiled),
        lambda blocks: _join(blocks, "concat_axis", concat_axis, tiled),
    )


def _rank(name: str, rank: int, comm: Communicator | None) -> int:
    size = team_of(comm).comm.size
    if not 0 <= operator.index(rank) < size:
        raise libddp.ArgumentError(f"{name} is {rank}, but the ranks are 0 to {size - 1}.")
    return operator.index(rank)


def broadcast(
    x: Tree, root: int = 0, *, comm: Communicator | None = None, label: str | None = None
) -> Tree:
    """The root's value. The other ranks pass arrays of the same shapes and dtypes."""
    root = _rank("root", root, comm)
    return _apply(_describe("broadcast", Kind.BROADCAST, comm, label, root=root), x)


def ppermute(
    x: Tree,
    perm: Iterable[tuple[int, int]],
    *,
    comm: Communicator | None = None,
    label: str | None = None,
) -> Tree:
    """Sends along each (source, destination) pair. A rank that is sent nothing gets zeros."""
    pairs = tuple((_rank("A source", a, comm), _rank("A destination", b, comm)) for a, b in perm)
    if any(len(set(ends)) < len(pairs) for ends in zip(*pairs, strict=True)):
        raise libddp.ArgumentError(
            f"perm is {list(pairs)}. A rank may be a source once, and a destination once."
        )
    return _apply(_describe("ppermute", Kind.PERMUTE, comm, label, pairs=pairs), x)


def barrier(*, comm: Communicator | None = None, label: str | None = None) -> None:
    """Later collectives start only once every rank has come here. Eagerly, so does the caller."""
    _primitive.run(_describe("barrier", Kind.BARRIER, comm, label), [])
