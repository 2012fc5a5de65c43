"""Each collective, under each transformation, against jax.lax's under shard_map."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, PartitionSpec
from jax_support import assert_close, on_host, place

import libddp.jax as lj

RANKS = 3
AXIS = "ranks"


def pair(name, *args, **keywords):
    return (
        lambda x: getattr(lj, name)(x, *args, **keywords),
        lambda x: getattr(lax, name)(x, AXIS, *args, **keywords),
    )


def collectives(size):
    """Ours and lax's, for leaves of shape (size, 2 * size) and (size, 2 * size, 2)."""
    ring = [(rank, (rank + 1) % size) for rank in range(size)]
    return {
        "psum": pair("psum"),
        "pmean": pair("pmean"),
        "pmax": pair("pmax"),
        "pmin": pair("pmin"),
        "all_gather": pair("all_gather", axis=1),
        "all_gather tiled": pair("all_gather", axis=1, tiled=True),
        "psum_scatter": pair("psum_scatter"),
        "psum_scatter tiled": pair("psum_scatter", scatter_dimension=1, tiled=True),
        # lax cannot differentiate this one if it is not tiled and the axes differ.
        "all_to_all": (
            lambda x: lj.all_to_all(x, 0, 1),
            lambda x: jax.tree.map(lambda a: a.swapaxes(0, 1), lax.all_to_all(x, AXIS, 0, 0)),
        ),
        "all_to_all tiled": pair("all_to_all", 1, 0, tiled=True),
        "ppermute": pair("ppermute", ring),
        "ppermute with gaps": pair("ppermute", [(size - 1, 0)]),
        "broadcast": (
            lambda x: lj.broadcast(x, 1),
            lambda x: jax.tree.map(lambda stack: stack[1], lax.all_gather(x, AXIS)),
        ),
    }


def inputs(size):
    random = np.random.default_rng(0)
    shapes = {"a": (size, size, 2 * size), "b": (size, size, 2 * size, 2)}
    return {name: random.uniform(-1, 1, shape).astype(np.float32) for name, shape in shapes.items()}


def loss_through(op):
    def loss(x):
        return sum(jnp.sin(y).sum() for y in jax.tree.leaves(op(jax.tree.map(jnp.square, x))))

    return loss


def stacked(x, axis):
    return jax.tree.map(lambda a: jnp.stack([a, a * a], axis), x)


def scanned(op, x):
    def body(carry, row):
        return carry + loss_through(op)(jax.tree.map(lambda a: a + jnp.sin(carry), row)), None

    return lax.scan(body, 0.0, stacked(x, 0))[0]


def branched(op, x):
    return lax.cond(x["a"].max() < 2, loss_through(op), lambda x: 0.0, x)


def one_leaf_batched(op, x):
    return jax.vmap(lambda a: op({"a": a, "b": x["b"]}), 1)(stacked(x["a"], 1))


VALUES = {
    "jit": lambda op, x: op(x),
    "vmap": lambda op, x: jax.vmap(op, 2)(stacked(x, 2)),
    "vmap of one leaf": one_leaf_batched,
    "scan": scanned,
    "cond": branched,
}
DERIVATIVES = {
    "grad": lambda op, x: jax.grad(loss_through(op))(x),
    "grad of one leaf": lambda op, x: jax.grad(lambda x: jnp.sin(op(x)["b"]).sum())(x),
    "jvp": lambda op, x: jax.jvp(op, (x,), (jax.tree.map(jnp.cos, x),)),
    "grad of grad": lambda op, x: jax.grad(lambda x: jax.grad(loss_through(op))(x)["a"].sum())(x),
    "vmap of grad": lambda op, x: jax.vmap(jax.grad(loss_through(op)))(stacked(x, 0)),
    "grad of scan": lambda op, x: jax.grad(functools.partial(scanned, op))(x),
    "grad of cond": lambda op, x: jax.grad(functools.partial(branched, op))(x),
    "grad of remat": lambda op, x: jax.grad(jax.checkpoint(loss_through(op)))(x),
}
EAGER = {"eager": "jit", "eager grad": "grad"}
# JAX transforms control flow alike for every collective, so two of them stand for all there.
IN_EVERY_WAY = {"psum", "all_gather"}


def ways_of(name):
    ways = VALUES | ({} if name in ("pmax", "pmin") else DERIVATIVES)
    few = ("jit", "grad") if "tiled" in name else ("jit", "vmap", "grad", "jvp")
    return {key: way for key, way in ways.items() if name in IN_EVERY_WAY or key in few}


def in_all_ways(ways, op, x):
    return {way: transform(op, x) for way, transform in ways.items()}


def one_by_one(op, x):
    """What "vmap" must give. Not all of lax's collectives can batch along a later axis."""
    return jax.tree.map(lambda *a: jnp.stack(a), op(x), op(jax.tree.map(jnp.square, x)))


def with_libddp(names):
    rank, size = place()
    x = jax.tree.map(lambda a: jnp.asarray(a[rank]), inputs(size))
    found = {}
    for name in names:
        op = collectives(size)[name][0]
        found[name] = jax.jit(functools.partial(in_all_ways, ways_of(name), op))(x)
        found[name]["eager"] = op(x)
        if name in IN_EVERY_WAY:
            found[name]["eager grad"] = DERIVATIVES["grad"](op, x)
    return on_host(found)


def with_lax(names, size):
    mesh = Mesh(jax.devices("cpu")[:size], AXIS)

    def on_each_device(name, x):
        own = jax.tree.map(lambda a: a[0], x)
        ways = {key: one_by_one if key == "vmap" else way for key, way in ways_of(name).items()}
        found = in_all_ways(ways, collectives(size)[name][1], own)
        return jax.tree.map(lambda a: jnp.asarray(a)[None], found)

    specs = {"in_specs": PartitionSpec(AXIS), "out_specs": PartitionSpec(AXIS), "check_vma": False}
    programs = {
        name: jax.shard_map(functools.partial(on_each_device, name), mesh=mesh, **specs)
        for name in names
    }
    return on_host({name: jax.jit(program)(inputs(size)) for name, program in programs.items()})


def compare(ours, theirs, name, rank):
    for way, values in ours[name].items():
        expected = jax.tree.map(lambda a: a[rank], theirs[name][EAGER.get(way, way)])
        try:
            assert_close(values, expected, 1e-4)
        except AssertionError as error:
            raise AssertionError(f"{name}, {way}, on rank {rank}") from error


@pytest.fixture(scope="module")
def results(request, run_jax):
    """One job serves all the cases that were selected."""
    tests = [item for item in request.session.items if "results" in item.fixturenames]
    names = [item.callspec.params["name"] for item in tests if item.path == request.path]
    return run_jax(RANKS, with_libddp, names), run_jax(1, with_lax, names, RANKS, devices=RANKS)[0]


SAMPLE = {"all_gather"}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.both_jax_releases] * (name in SAMPLE))
        for name in collectives(RANKS)
    ],
)
def test_values_and_derivatives_match(results, name):
    ranks, oracle = results
    for rank, found in enumerate(ranks):
        compare(found, oracle, name, rank)
