"""Dtypes, shapes and arguments."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax_support import assert_same_bits, place

import libddp
import libddp.jax as lj

REAL = ["float32", "float64", "float16", "bfloat16", "int8", "uint8", "int32", "int64"]
COMPLEX = ["complex64", "complex128"]
ONLY_MOVED = ["bool", "int16", "uint16", "uint32", "uint64", "float8_e4m3fn"]


def sample(rank, dtypes, shape=(2, 3)):
    values = (np.arange(math.prod(shape)).reshape(shape) * (rank + 1)) % 5
    return {
        name: (values * (1 + 2j) if name in COMPLEX else values).astype(jnp.dtype(name))
        for name in dtypes
    }


def assert_equal(found, expected):
    assert jax.tree.map(lambda a: (a.shape, a.dtype), found) == jax.tree.map(
        lambda a: (a.shape, a.dtype), expected
    )
    assert_same_bits(found, expected)


def every_dtype():
    rank, size = place()

    def over_ranks(combine, dtypes):
        trees = [sample(each, dtypes) for each in range(size)]
        return jax.tree.map(lambda *a: combine(np.stack(a)).astype(a[0].dtype), *trees)

    with jax.enable_x64():
        summed, moved = REAL + COMPLEX, REAL + COMPLEX + ONLY_MOVED
        assert_equal(lj.psum(sample(rank, summed)), over_ranks(lambda a: a.sum(0), summed))
        ordered = [*REAL, "bool"]
        assert_equal(lj.pmax(sample(rank, ordered)), over_ranks(lambda a: a.max(0), ordered))
        assert_equal(lj.all_gather(sample(rank, moved)), over_ranks(lambda a: a, moved))
        assert_equal(lj.broadcast(sample(rank, moved), size - 1), sample(size - 1, moved))

    assert_equal(lj.psum(np.array([True, rank == 0])), np.int32([size, 1]))
    assert_equal(lj.pmean(np.int32(rank)), np.float32((size - 1) / 2))
    assert lj.psum(rank + 1.0) == size * (size + 1) / 2
    assert (lj.psum(1.0) * jnp.bfloat16(1)).dtype == jnp.bfloat16  # still weakly typed
    key = lj.broadcast(jax.random.key(rank + 5))
    assert jax.random.uniform(key) == jax.random.uniform(jax.random.key(5))


@pytest.mark.both_jax_releases
def test_every_dtype_arrives_exactly(run_jax):
    run_jax(2, every_dtype)


def trees_of_all_sizes():
    """Small leaves travel packed and large ones alone; this has both, in two dtypes."""
    rank, size = place()
    counts = [0, 1, 7, 600, 5000, 16384, 16385, 300_001] + [1000 + i for i in range(150)]

    def tree(of, blocks=()):
        def leaf(i, count):
            values = np.arange(math.prod(blocks) * count).reshape(*blocks, count)
            return ((values + i) * (of + 1) % 251).astype(np.int32 if i % 5 == 2 else np.float32)

        return [leaf(i, count) for i, count in enumerate(counts)]

    @jax.jit
    def program(flat, dealt):
        return (
            lj.psum(flat),
            lj.all_gather(flat),
            lj.psum_scatter(dealt),
            lj.all_to_all(dealt, 0, 0),
        )

    flats, dealts = ([tree(of, blocks) for of in range(size)] for blocks in ((), (size,)))
    expected = (
        jax.tree.map(lambda *a: sum(a), *flats),
        jax.tree.map(lambda *a: np.stack(a), *flats),
        jax.tree.map(lambda *a: sum(a)[rank], *dealts),
        jax.tree.map(lambda *a: np.stack(a)[:, rank], *dealts),
    )
    for _ in range(2):
        assert_equal(program(flats[rank], dealts[rank]), expected)
    assert lj.psum({"nothing": None}) == {"nothing": None}


@pytest.mark.parametrize("size", [1, 3])
def test_trees_with_leaves_of_all_sizes(run_jax, size):
    run_jax(size, trees_of_all_sizes)


def inputs_stay():
    rank, size = place()
    mean = (size + 1) / 2
    calls = {lj.pmean: mean, lj.broadcast: 1, lambda x: lj.average_gradients(x)[0]: mean}
    for call, expected in calls.items():
        x = jnp.full(100_000, rank + 1.0, jnp.float32)
        inside = jax.jit(lambda x, call=call: (call(y := x + 0.0 * x), y))(x)
        for found in (call(x), jax.jit(call)(x), inside[0]):
            np.testing.assert_array_equal(found, expected)
        np.testing.assert_array_equal(inside[1], rank + 1)
        np.testing.assert_array_equal(x, rank + 1)
        np.testing.assert_array_equal(jax.jit(call, donate_argnums=0)(x + 0), expected)

    twice = jax.jit(lambda x: lj.average_gradients([y := x * 2, y])[0])(x)
    np.testing.assert_array_equal(twice, 2 * mean)


def test_inputs_are_never_changed(run_jax):
    run_jax(2, inputs_stay)


def refusals():
    x = jnp.ones((3, 4))
    closed = lj.world().split(0)
    closed.close()
    scale = lj.LossScale.of()
    wrong = libddp.ArgumentError
    cases = [
        (TypeError, "sum of uint16 values. Cast", lambda: lj.psum([x, x.astype("uint16")])),
        (TypeError, "max of complex64", lambda: lj.pmax(x.astype("complex64"))),
        (TypeError, "sum of key", lambda: lj.psum(jax.random.key(0))),
        (TypeError, "cannot move int4", lambda: lj.all_gather(x.astype("int4"))),
        (TypeError, "Gradient w is int32", lambda: lj.average_gradients({"w": x.astype("int32")})),
        (
            TypeError,
            "float16, which would underflow",
            lambda: lj.average_gradients(x.astype("float16"), loss_scale=scale),
        ),
        (
            TypeError,
            "sum of float8_e4m3fn",
            lambda: jax.grad(lambda x: lj.all_gather(x.astype("float8_e4m3fn"))[0, 0, 0].real)(x),
        ),
        (NotImplementedError, "stop_gradient", lambda: jax.grad(lj.pmax)(1.0)),
        (NotImplementedError, "pmean", lambda: jax.grad(lambda x: lj.average_gradients(x)[0])(1.0)),
        (wrong, "root is 2", lambda: lj.broadcast(x, 2)),
        (wrong, "destination is -1", lambda: lj.ppermute(x, [(0, -1)])),
        (wrong, "a destination once", lambda: lj.ppermute(x, [(0, 1), (1, 1)])),
        (wrong, "unless tiled", lambda: lj.psum_scatter(x, scatter_dimension=1)),
        (wrong, "a multiple of", lambda: lj.all_to_all(x, 0, 1, tiled=True)),
        (wrong, "concat_axis is 2", lambda: lj.all_to_all(x, 1, 2, tiled=True)),
        (wrong, "axis is 2", lambda: lj.all_gather(x, axis=2, tiled=True)),
        (wrong, "comm is 'i'", lambda: lj.psum(x, comm="i")),
        (wrong, "label is 3", lambda: lj.psum(x, label=3)),
        (wrong, "weight has shape", lambda: lj.average_gradients(x, weight=x)),
        (wrong, "clip is -1", lambda: lj.average_gradients(x, clip=-1)),
        (wrong, "clip_by is 1", lambda: lj.average_gradients(x, clip=1, clip_by=1)),
        (wrong, "return_step", lambda: lj.value_and_grad(jnp.sum, loss_scale=scale)),
        (wrong, "accumulate is 0", lambda: libddp.jax.optax.distributed(accumulate=0)),
        (libddp.StateError, "closed", lambda: lj.psum(x, comm=closed)),
    ]
    before = lj.world().counters().operations
    for kind, message, call in cases:
        with pytest.raises(kind, match=message):
            jax.eval_shape(call)
    assert lj.world().counters().operations == before
    assert lj.psum(1) == 2


def test_bad_arguments_are_refused_at_trace_time(run_jax):
    run_jax(2, refusals)


def in_a_mesh():
    sharding = NamedSharding(Mesh(jax.devices(), "x"), PartitionSpec("x"))
    with pytest.raises(ValueError, match=r"in a mesh, use jax.lax's collectives"):
        jax.jit(lj.psum)(jax.device_put(np.ones(4, np.float32), sharding))
    for device in jax.devices():
        found = jax.jit(lj.psum)(jax.device_put(1.0, device))
        assert (found, found.devices()) == (1, {device})


def test_a_program_for_several_devices_is_refused(run_jax):
    run_jax(1, in_a_mesh, devices=2)
