"""N ranks with their shares of a batch follow one process with all of it."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax_support import assert_close, assert_same_bits, assert_same_on_all_ranks, place

import libddp
import libddp.jax as lj
from libddp.jax.optax import distributed

SMALL_BUCKETS = {"LIBDDP_BUCKET_BYTES": 256}
ROWS = 12


def initial(seed=0):
    random = np.random.default_rng(seed)
    shapes = {"hidden": {"w": (5, 16), "b": (16,)}, "out": {"w": (16, 3)}, "unused": (2,)}
    return jax.tree.map(
        lambda shape: random.normal(size=shape).astype(np.float32),
        shapes,
        is_leaf=lambda node: isinstance(node, tuple),
    )


def batch(step):
    return np.random.default_rng(100 + step).normal(size=(ROWS, 8)).astype(np.float32)


def loss_of(params, rows, mask=None):
    hidden = jnp.tanh(rows[:, :5] @ params["hidden"]["w"] + params["hidden"]["b"])
    errors = jnp.square(hidden @ params["out"]["w"] - rows[:, 5:]).sum(1)
    return errors.mean() if mask is None else (errors * mask).sum() / mask.sum()


def uneven_mask(step, part, parts):
    """Which rows are a part's. In step 1 the last part has none, so its loss is NaN."""
    owners = np.random.default_rng(step).integers(parts - (step == 1 and parts > 1), size=ROWS)
    return (owners == part).astype(np.float32)


def alone(optimizer, steps):
    """The oracle: plain JAX and Optax on whole batches."""

    @jax.jit
    def step(params, state, rows):
        loss, gradients = jax.value_and_grad(loss_of)(params, rows)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    params, losses = initial(), []
    state = optimizer.init(params)
    for number in steps:
        params, state, loss = step(params, state, batch(number))
        losses.append(loss)
    return params, losses


def with_value_and_grad():
    rank, size = place()

    @jax.jit
    def even(params, rows):
        loss, gradients = lj.value_and_grad(loss_of)(params, rows)
        return jax.tree.map(lambda p, g: p - 0.05 * g, params, gradients), loss

    @jax.jit
    def uneven(params, rows, mask):
        with_aux = lj.value_and_grad(
            lambda mask, params: (loss_of(params, rows, mask), rank), 1, True, weight=mask.sum()
        )
        (loss, aux), gradients = with_aux(mask, params)
        return jax.tree.map(lambda p, g: p - 0.05 * g, params, gradients), loss, aux

    params, losses = lj.broadcast_parameters(initial(seed=rank)), []
    for number in range(3):
        params, loss, aux = uneven(params, batch(number), uneven_mask(number, rank, size))
        assert aux == rank
        losses.append(loss)
    for number in range(3, 6):
        params, loss = even(params, batch(number)[rank::size])
        losses.append(loss)
    assert_close((params, losses), alone(optax.sgd(0.05), range(6)), 1e-4)
    assert_same_on_all_ranks((params, losses))
    return {each.bucket_set for each in lj.world().history()} - {0}


@pytest.mark.both_jax_releases
def test_value_and_grad_follows_one_process_with_one_set_of_buckets(run_jax):
    assert run_jax(3, with_value_and_grad, env=SMALL_BUCKETS) == [{1}] * 3


def stepper(optimizer):
    @jax.jit
    def step(params, state, rows, mask, poison=1.0):
        gradients = jax.grad(lambda p: loss_of(p, rows, mask) * state.loss_scale * poison)(params)
        updates, state = optimizer.update(gradients, state, params, weight=mask.sum())
        return optax.apply_updates(params, updates), state

    return step


def with_optax(accumulate):
    rank, size = place()
    inner = optax.sgd(0.05, momentum=0.9)
    scaler = libddp.LossScaler(1024, growth_interval=2)
    optimizer = distributed(inner, accumulate=accumulate, scaler=scaler, clip=4.0)
    step, params = stepper(optimizer), initial()
    state, scales = optimizer.init(params), []
    for number in range(6):
        for part in range(accumulate):
            before = lj.world().counters().operations, params, state.inner
            mask = uneven_mask(number, part * size + rank, accumulate * size)
            overflows = (number, part, rank) == (3, 0, 0)
            params, state = step(params, state, batch(number), mask, np.inf if overflows else 1.0)
            is_last = part == accumulate - 1
            assert (lj.world().counters().operations > before[0]) == is_last
            assert state.applied == (is_last and number != 3)
            if not state.applied:
                assert_same_bits((params, state.inner), before[1:])
        assert state.step.total_weight == ROWS
        scales.append(float(state.loss_scale))
    assert scales == [1024, 2048, 2048, 1024, 1024, 2048]
    oracle = optax.chain(optax.clip_by_global_norm(4.0), inner)
    assert_close(params, alone(oracle, [0, 1, 2, 4, 5])[0], 1e-4)

    for _ in range(accumulate):
        idle, state = step(params, state, batch(0), np.zeros(ROWS, np.float32))
    assert_same_bits(idle, params)
    assert_same_on_all_ranks((params, state))


@pytest.mark.parametrize("accumulate", [1, pytest.param(3, marks=pytest.mark.both_jax_releases)])
def test_optax_weighs_accumulates_scales_skips_and_clips(run_jax, accumulate):
    run_jax(2, with_optax, accumulate, env=SMALL_BUCKETS)


def in_a_chain():
    rank, size = place()
    optimizer = optax.chain(distributed(), optax.adamw(0.01))

    def step(carry, rows):
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss_of)(params, rows), state, params)
        return (optax.apply_updates(params, updates), state), None

    shares = np.stack([batch(number)[rank::size] for number in range(5)])
    (params, _), _ = jax.lax.scan(step, (initial(), optimizer.init(initial())), shares)
    assert_close(params, alone(optax.adamw(0.01), range(5))[0], 1e-4)
    assert_same_on_all_ranks(params)


def test_optax_in_a_chain_under_scan(run_jax):
    run_jax(2, in_a_chain)


def statistics_and_clipping():
    rank, size = place()
    own = [{"a": np.float32([3, -8]) * (r + 1), "b": np.float32([r, 2])} for r in range(size)]
    weights = np.arange(1.0, size + 1)
    mean = jax.tree.map(lambda *a: np.average(a, 0, weights), *own)
    flat = np.concatenate(jax.tree.leaves(mean))
    for by, clipped in {
        2: lambda a: a * 2 / np.linalg.norm(flat),
        math.inf: lambda a: a * 2 / np.abs(flat).max(),
        "value": lambda a: a.clip(-2, 2),
    }.items():
        found, step = lj.average_gradients(own[rank], weight=weights[rank], clip=2, clip_by=by)
        assert_close(found, jax.tree.map(clipped, mean))
        assert_close((step.norm, step.total_weight), (np.linalg.norm(flat), weights.sum()))
        assert step.is_finite and step.loss_scale is None

    members = jnp.float32([[3, 4], [0.3, 0.4]]) * (2 * rank + 1) / size
    found, step = jax.vmap(lambda g: lj.average_gradients(g, clip=1))(members)
    assert_close((found, step.norm), (np.array([[0.6, 0.8], [0.3, 0.4]]), np.array([5, 0.5])))

    mixed = {name: jnp.full(3, 2 * rank, name) for name in ("bfloat16", "float16", "complex64")}
    found, _ = lj.average_gradients(mixed | {"empty": jnp.zeros(0)})
    for name in mixed:
        assert found[name].dtype == name and (found[name] == size - 1).all()
    assert lj.average_gradients({})[1].total_weight == size

    # Another tree with the same sizes, and the gradient of an integer.
    found, _ = lj.average_gradients(
        jax.grad(lambda p: p[0] * p[1], allow_int=True)((1.0, 2 * rank))
    )
    assert found[0] == size - 1 and found[1].dtype == jax.dtypes.float0


def test_statistics_clipping_and_dtypes(run_jax):
    run_jax(2, statistics_and_clipping)


def scaled_until_stuck():
    rank, _ = place()

    @jax.jit
    def step(scale, x):
        def loss(params):
            return (params["w"].astype(jnp.float16) * x).astype(jnp.float32)

        return lj.value_and_grad(loss, loss_scale=scale, return_step=True)({"w": 1.0})

    scale = lj.LossScale.of(libddp.LossScaler(2**16, min_scale=2**12))
    finite = []
    for _ in range(4):
        loss, gradients, found = step(scale, jnp.float16(4 * rank))
        scale = found.loss_scale
        finite.append(bool(found.is_finite))
    assert finite == [False, False, False, True]  # 4 * 2**13 is the first that fits
    assert (loss, gradients["w"], scale.scale, scale.good_steps) == (2, 2, 2**13, 1)

    bad = jnp.float16(np.nan if rank else 1)
    scale = step(scale, bad)[2].loss_scale
    origin = "" if lj.world().device_transport else ", from rank 1"
    with pytest.raises(jax.errors.JaxRuntimeError, match=f'stuck .*"w".{origin}.*NOT_FINITE'):
        jax.block_until_ready(step(scale, bad))
    assert lj.world().failure() is None
    assert lj.psum(1) == 2


def test_the_scale_backs_off_until_float16_fits_and_says_when_it_is_stuck(run_jax):
    run_jax(2, scaled_until_stuck)


def asked_to_stop():
    comm, step = lj.world(), jax.jit(lj.value_and_grad(jnp.square))
    answers = []
    for number in range(3):
        if (comm.rank, number) == (1, 1):
            comm.request_stop()
        step(step(1.0)[1])
        answers.append(comm.should_stop())
    return answers


def test_a_step_does_not_swallow_a_request_to_stop(run_jax):
    assert run_jax(2, asked_to_stop) == [[False, True, False]] * 2


def with_flax():
    from flax import nnx

    rank, size = place()

    def make(seed):
        rngs = nnx.Rngs(seed)
        layers = nnx.Linear(5, 8, rngs=rngs), nnx.LayerNorm(8, rngs=rngs), nnx.tanh
        return nnx.Sequential(*layers, nnx.Linear(8, 3, rngs=rngs))

    @nnx.jit
    def step(model, optimizer, rows):
        def loss(model):
            scale = getattr(optimizer.opt_state, "loss_scale", 1)
            return jnp.square(model(rows[:, :5]) - rows[:, 5:]).mean() * scale

        optimizer.update(model, nnx.grad(loss)(model))

    ours, theirs = make(rank), make(0)
    nnx.update(ours, lj.broadcast_parameters(nnx.state(ours)))
    for model, rule, rows in (
        (ours, distributed(optax.adam(0.01), scaler=libddp.LossScaler()), slice(rank, None, size)),
        (theirs, optax.adam(0.01), slice(None)),
    ):
        optimizer = nnx.Optimizer(model, rule, wrt=nnx.Param)
        for number in range(4):
            step(model, optimizer, batch(number)[rows])
    assert_close(nnx.state(ours), nnx.state(theirs), 1e-4)
    assert_same_on_all_ranks(nnx.state(ours))


def test_flax_nnx_follows_one_process(run_jax):
    run_jax(2, with_flax)
