"""libddp.jax.jit acts as jax.jit does, without JAX's slow path. test_jax_order.py has its order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.interpreters import pxla
from jax_support import assert_close, place

import libddp
import libddp.jax as lj

pytestmark = pytest.mark.both_jax_releases


def options_and_results():
    rank, _ = place()
    closed_over = np.arange(3.0)

    def step(state, how, *, times):
        total = {"sum": lj.psum, "max": lj.pmax}[how](state["x"] * times) + closed_over
        return {"x": total, "key": jax.random.split(state["key"])[0], "weak": 1.0, "none": None}

    def fresh():
        return {"x": jnp.full(3, rank + 1.0), "key": jax.random.key(1)}

    options = {"static_argnames": ("how", "times"), "donate_argnums": 0}
    ours, theirs = lj.jit(step, **options), jax.jit(step, **options)
    assert ours.__name__ == "step"
    for how, values in (("sum", [6, 7, 8]), ("max", [4, 5, 6])) * 2:
        given = fresh()
        found, expected = ours(given, how, times=2), theirs(fresh(), how, times=2)
        assert found["x"].tolist() == values
        assert found["key"] == expected["key"]
        assert jax.tree.map(jax.typeof, found) == jax.tree.map(jax.typeof, expected)
        assert given["x"].is_deleted()

    total = lj.jit(lambda x: lj.psum(x * x))
    assert total(jax.device_put(1.0, jax.devices()[0])).committed
    assert not total(1.0).committed
    assert jax.grad(total)(3.0) == 12
    assert_close(jax.vmap(total)(jnp.arange(3.0)), jnp.array([0, 2, 8.0]))
    assert lj.jit(lambda x: total(x) + 1)(2.0) == 9
    with jax.disable_jit():
        assert lj.jit(lambda x: float(lj.psum(x)))(1.0) == 2
    assert lj.jit(lambda x: x + 1)(1) == 2


def other_effects():
    seen = []

    @lj.jit
    def logged(x):
        total = lj.psum(x)
        jax.debug.callback(lambda value: seen.append(float(value)), total, ordered=True)
        return total

    for x in (1.0, 2.0, 3.0):
        logged(x)
    jax.effects_barrier()
    assert seen == [2, 4, 6]


def one_compilation_and_no_python():
    compiled, through_python = [], []
    usual = pxla.ExecuteReplicated.__call__

    def counted(self, *arrays):
        through_python.append(self.name)
        return usual(self, *arrays)

    x = jax.device_put(np.ones(3, np.float32), jax.devices()[0])
    ours, theirs = lj.jit(lj.pmean), jax.jit(lj.pmean)
    theirs(x)
    lj.synchronize()
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiled.append(event) if "backend_compile" in event else None
    )
    pxla.ExecuteReplicated.__call__ = counted
    for _ in range(2):  # with no token, its own, and that of JAX's path
        through_python.clear()
        ours(ours(x))
        ours(theirs(x))
        lj.synchronize()
    assert (len(compiled), len(through_python)) == (1, 1)


def failures():
    rank, _ = place()
    for rows in (1, 200):  # XLA runs a costly program on a thread of its own

        def step(weight, comm, rows=rows):
            spent = jnp.tanh(jnp.full((rows, rows), weight) @ jnp.eye(rows))[0]
            return lj.average_gradients(spent, weight=weight, comm=comm)[0]

        step = lj.jit(step, static_argnums=1)
        with lj.world().split(0) as comm:
            for _ in range(3):
                step(1.0, comm).block_until_ready()
            with pytest.raises(jax.errors.JaxRuntimeError, match=r"libddp: .*weight is -1"):
                step(-1.0, comm).block_until_ready()
        assert lj.psum(1) == 2

    def disagree(matrix, comm):
        [lj.psum, lj.pmax][rank](jnp.tanh(matrix @ matrix), comm=comm)

    total = lj.jit(lj.psum)
    for jit in (lj.jit, jax.jit):
        with lj.world().split(0) as comm:
            jit(disagree, static_argnums=1)(jnp.eye(200), comm)
            with pytest.raises(jax.errors.JaxRuntimeError, match="max"):
                total(1).block_until_ready()
            with pytest.raises(libddp.MismatchError, match="max"):
                lj.synchronize()
        assert total(1) == 2


def on_several_devices():
    total = lj.jit(lj.psum)
    for device in jax.devices() * 2:
        assert total(jax.device_put(1.0, device)).devices() == {device}
        assert jax.jit(lj.psum)(1.0) == 2
        with jax.default_device(device):
            assert total(1.0).devices() == {device}
    spread = jax.device_put(np.ones(2), jax.NamedSharding(jax.make_mesh((2,), "x"), jax.P("x")))
    with pytest.raises(ValueError, match="one device for each process"):
        total(spread)


def acts_as_jaxs():
    on_several_devices()
    options_and_results()
    other_effects()
    failures()
    one_compilation_and_no_python()


def test_it_acts_as_jaxs_and_takes_the_fast_path(run_jax):
    run_jax(2, acts_as_jaxs, devices=2)
