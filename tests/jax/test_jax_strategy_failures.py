"""What the strategies refuse, and what they do about state that lives outside JAX's values."""

import gc

import jax
import numpy as np
import optax
import pytest
from jax_model import stepper
from jax_support import assert_close

import libddp
import libddp.jax as lj
from libddp.jax.optax import adam, adamw, distributed, partition, sgd

PARAMS = {"w": np.ones(40, np.float32)}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: distributed(sgd(1), strategy="zero"), "must be one of 'allreduce', 'sharded'"),
        (lambda: distributed(strategy="sharded"), "shards an optimizer"),
        (lambda: distributed(sgd(1), strategy="byteps", staleness=2), "always synchronous"),
        (lambda: distributed(sgd(1), strategy="parameter_server", staleness=-1), "None for no"),
        (lambda: distributed(optax.adam(1), strategy="parameter_server"), "cannot take one of"),
        (lambda: distributed(optax.chain(adam(1)), strategy="parameter_server"), "nothing chained"),
        (lambda: lj.value_and_grad(sum, strategy="sharded"), "no rank gets the whole gradient"),
        (lambda: adam(float("nan")), "learning_rate is nan"),
        (lambda: adamw(0.1, b2=1), "b2 is 1"),
        (lambda: sgd(0.1, nesterov=True), "needs a momentum"),
        (lambda: partition({"a": optax.sgd(1)}, "a"), "not built in"),
        (lambda: partition({"a": None}, {"w": "b"}).init(PARAMS), "'b' has no optimizer"),
        (lambda: adamw(0.1, mask={"v": True}).init(PARAMS), "mask does not fit"),
    ],
)
def test_impossible_set_ups_are_refused_at_once(build, message):
    with pytest.raises(libddp.ArgumentError, match=message):
        build()


def fails(step, *arguments, match):
    with pytest.raises(jax.errors.JaxRuntimeError, match=match):
        jax.block_until_ready(step(*arguments))
    try:  # noqa: SIM105  The failure is repeated here if it came after the dispatch.
        lj.synchronize()
    except libddp.StateError:
        pass


def misused():
    sharded = distributed(optax.sgd(0.1, 0.9), strategy="sharded")
    state = sharded.init(PARAMS)
    whole = sharded.gather_state(state, PARAMS)
    with pytest.raises(libddp.ArgumentError, match="goes through load_state"):
        sharded.update(PARAMS, whole, PARAMS)
    with pytest.raises(libddp.ArgumentError, match=r"w of the optimizer's state has shape \("):
        sharded.load_state(state, PARAMS)
    with pytest.raises(libddp.ArgumentError, match=r"its gradient has \(3,\)"):
        sharded.update({"w": np.ones(3, np.float32)}, state, PARAMS)
    with pytest.raises(TypeError, match="z is complex64"):
        sharded.init({"z": np.ones(3, np.complex64)})
    with pytest.raises(NotImplementedError, match="under vmap"):
        jax.make_jaxpr(jax.vmap(lambda w: sharded.update({"w": w}, state)))(np.ones((2, 40)))

    for strategy in ("sharded", "parameter_server"):
        optimizer = distributed(sgd(0.25, 0.5), strategy=strategy)
        update, first = stepper(optimizer).update, optimizer.init(PARAMS)
        with pytest.raises(libddp.ArgumentError, match="need the parameters"):
            optimizer.update(PARAMS, first)
        params, state = update(PARAMS, first, PARAMS)
        fails(update, PARAMS, first, PARAMS, match="not the latest")
        edited = {"w": np.asarray(params["w"]) + 10}
        if strategy == "parameter_server":
            fails(update, edited, state, PARAMS, match="the servers have their own copy")
            state = optimizer.load_state(optimizer.gather_state(state, edited), edited)
        # No refused call has moved the momentum.
        assert_close(update(edited, state, PARAMS)[0]["w"], np.full(40, 10.75 - 0.25 * 1.5))


def test_misuse_is_refused_and_loses_nothing(run_jax):
    run_jax(2, misused)


def shared_megabytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("RssShmem")) / 1024


def one_after_another():
    params, sizes = {"w": np.ones(1 << 21, np.float32)}, []
    for _ in range(3):
        distributed(sgd(0.1), strategy="sharded").init(params)
        gc.collect()
        sizes.append(shared_megabytes())
    assert sizes[0] >= 16 and sizes[2] < sizes[0] + 8


def test_a_dropped_optimizers_memory_is_freed(run_jax):
    run_jax(1, one_after_another)
