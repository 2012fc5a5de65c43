"""One jitted Optax loop follows plain Optax in one process, whatever the strategy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax_model import ROWS, SMALL_BUCKETS, alone, initial, stepper
from jax_support import assert_close, assert_same_bits, assert_same_on_all_ranks, on_host, place
from spreading import spread

import libddp
import libddp.jax as lj
import libddp.jax.optax as built_in
from libddp.jax.optax import distributed

STEPS = range(100)
LABELS = {"hidden": "adam", "out": {"w": "sgd", "gain": "frozen"}}


def matrices(params):
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


def in_groups(library=optax):
    """The same optimizer from Optax, or from libddp's built-in ones."""
    schedule = optax.cosine_decay_schedule(0.01, 120)
    groups = {
        "adam": library.adamw(schedule, b1=0.8, eps=1e-6, weight_decay=0.1, mask=matrices),
        "sgd": library.sgd(0.02, momentum=0.9, nesterov=True),
        "frozen": optax.set_to_zero() if library is optax else None,
    }
    return library.partition(groups, LABELS)


def oracle(make, steps):
    """For a process of its own, where XLA compiles faster than in pytest's."""
    return alone(make(), steps)


def train(optimizer, steps=STEPS, start=None, comm=None):
    comm, step = comm or lj.world(), stepper(optimizer)
    params, state = start or (initial(), optimizer.init(initial()))
    for number in steps:
        params, state = step(params, state, number, comm.rank, comm.size)
    return params, state


def every_strategy(expected, enter):
    enter()
    for strategy, library in [
        ("sharded", optax),
        ("sharded_gradients" if lj.world().size == 3 else "sharded", built_in),
        ("parameter_server", built_in),
        ("byteps", built_in if lj.world().size == 2 else optax),
    ]:
        optimizer = distributed(in_groups(library), strategy=strategy)
        params, state = train(optimizer)
        print(strategy, library.__name__)
        assert_close(params, expected[0], 2e-5)
        assert_same_on_all_ranks(params)
        assert state.step.total_weight == ROWS
        if (strategy, library) == ("sharded", optax):
            kept = sum(leaf.size for leaf in jax.tree.leaves(state.inner))
            assert_close(optimizer.gather_state(state, params).inner, expected[1], 2e-5)
    return kept, lj.world().host()


@pytest.fixture(scope="module")
def expected(run_jax):
    return run_jax(1, oracle, in_groups, STEPS)[0]


@pytest.mark.parametrize("hosts", ["aa", "aaa", "aabb"])
def test_each_synchronous_strategy_follows_one_process(run_jax, expected, hosts):
    size = len(hosts)
    with spread(hosts) as (enter, variables):
        found = run_jax(size, every_strategy, expected, enter, env=SMALL_BUCKETS | variables)
    kept, seen_hosts = zip(*found, strict=True)
    assert len(set(seen_hosts)) == len(set(hosts))
    counters = sum(leaf.ndim == 0 for leaf in jax.tree.leaves(expected[1]))
    whole = sum(leaf.size for leaf in jax.tree.leaves(expected[1])) - counters
    assert sum(kept) - size * counters == whole
    assert max(kept) < whole / size + 64  # shards are cut at cache lines


def not_element_wise():
    """A global norm, norms and maxima of tensors, a cond and factored state."""
    by_maximum = optax.stateless_with_tree_map(lambda g, _: g / (1 + jnp.abs(g).max() - g.min()))
    chain = optax.chain(
        optax.clip_by_global_norm(0.5),
        by_maximum,
        optax.trace(0.5),
        optax.scale_by_factored_rms(min_dim_size_to_factor=4),
        optax.scale_by_trust_ratio(),
        optax.scale(-0.01),
    )
    return optax.apply_if_finite(chain, 5)


def collectives_in_a_step(optimizer):
    def update(params, state):
        return optimizer.update(params, state, params)

    state = jax.eval_shape(optimizer.init, initial())
    return str(jax.make_jaxpr(update)(initial(), state)).count("libddp_collective")


def whole_tensors(expected):
    optimizer = distributed(not_element_wise(), strategy="sharded")
    params, state = train(optimizer, range(10))
    assert_close(params, expected, 2e-5)
    assert_same_on_all_ranks(params)
    # Only rank 1's gradient is not finite, and only the optimizer looks.
    bad = jax.tree.map(np.ones_like, initial())
    bad["hidden"]["b"][0] = np.inf if lj.world().rank else 0
    assert_same_bits(stepper(optimizer).update(params, state, bad)[0], params)

    adam = optax.adamw(0.1)
    assert collectives_in_a_step(distributed(adam, strategy="sharded")) == 0
    clipped = optax.chain(optax.clip_by_global_norm(1.0), adam)
    assert collectives_in_a_step(distributed(clipped, strategy="sharded")) == 1


@pytest.mark.both_jax_releases
def test_transformations_of_whole_tensors_are_right_on_shards(run_jax):
    [(params, _)] = run_jax(1, oracle, not_element_wise, range(10))
    run_jax(2, whole_tensors, params, env=SMALL_BUCKETS)


def scaled_and_clipped(expected):
    rank, size = place()
    for strategy, inner in [
        ("sharded", optax.sgd(0.05, 0.9)),
        ("sharded", built_in.sgd(0.05, 0.9)),
        ("parameter_server", built_in.sgd(0.05, 0.9)),
    ]:
        scaler = libddp.LossScaler(1024, growth_interval=2)
        optimizer = distributed(inner, strategy=strategy, accumulate=2, scaler=scaler, clip=0.5)
        step, params, scales = stepper(optimizer), initial(), []
        state = optimizer.init(params)
        for number in range(6):
            before = params
            for part in (rank, size + rank):
                poison = np.inf if (number, part) == (3, 1) else 1
                params, state = step(params, state, number, part, 2 * size, poison)
            assert state.applied == (number != 3)
            assert state.step.norm > 0.5
            if number == 3:
                assert_same_bits(params, before)
            scales.append(float(state.loss_scale))
        assert scales == [1024, 2048, 2048, 1024, 1024, 2048], strategy
        assert_close(params, expected)
        assert_same_on_all_ranks(params)


def clipped_sgd():
    return optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.05, 0.9))


def test_accumulation_the_loss_scale_and_clipping(run_jax):
    [(params, _)] = run_jax(1, oracle, clipped_sgd, [0, 1, 2, 4, 5])
    run_jax(2, scaled_and_clipped, params, env=SMALL_BUCKETS)


def decayed_adam(library=optax):
    rate = optax.linear_schedule(0.02, 0.001, 10)
    if library is built_in:
        return built_in.adam(rate, weight_decay=0.1)
    return optax.chain(optax.add_decayed_weights(0.1), optax.adam(rate))


def moved(expected):
    """Each rank starts alone, and both go on together."""
    single = lj.world().split(lj.world().rank)
    for library, first, second in [
        (optax, "sharded", "sharded"),
        (built_in, "sharded", "parameter_server"),
    ]:
        before = distributed(decayed_adam(library), strategy=first, comm=single)
        params, state = train(before, range(5), comm=single)
        params, whole = on_host((params, before.gather_state(state, params)))
        after = distributed(decayed_adam(library), strategy=second)
        params, state = train(after, range(5, 10), (params, after.load_state(whole, params)))
        assert_close(params, expected[0])
        inner = after.gather_state(state, params).inner
        if library is built_in:
            assert (inner.steps, inner.updates) == (10, 10)
            assert_close(inner.second_moment, optax.tree.get(expected[1], "nu"))
        else:
            assert_close(inner, expected[1])


def test_state_moves_to_another_world_size_and_strategy(run_jax):
    run_jax(2, moved, *run_jax(1, oracle, decayed_adam, range(10)), env=SMALL_BUCKETS)


def in_16_bits():
    """A step of 2^-10 is lost in a bfloat16 1, unless there is a master."""
    ones = {"w": np.ones(45, jnp.bfloat16)}
    for strategy in ("allreduce", "sharded", "parameter_server"):
        optimizer = distributed(built_in.sgd(2**-10), strategy=strategy)
        update, params, state = stepper(optimizer).update, ones, optimizer.init(ones)
        for number in range(6):
            params, state = update(params, state, ones)
            if number == 1:
                state = optimizer.load_state(optimizer.gather_state(state, params), params)
        # Without the saved master's two steps it would round to 1 - 2^-8.
        assert_same_bits(params, np.full(45, 1 - 2**-7, jnp.bfloat16))

    widening = distributed(optax.sgd(0.25, 0.5, accumulator_dtype=jnp.float32), strategy="sharded")
    changes, _ = jax.jit(widening.update)(ones, widening.init(ones))
    assert_same_bits(changes, np.full(45, -0.25, np.float32))


def test_16_bit_parameters_have_masters(run_jax):
    run_jax(2, in_16_bits)


def with_nnx():
    from flax import nnx

    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: jnp.square(model(x) - 1).mean())(model))

    rank, size = place()
    x, found = np.arange(20, dtype=np.float32).reshape(4, 5) / 20, []
    for rule, rows in [
        (optax.adam(0.01), x),
        (distributed(optax.adam(0.01), strategy="sharded"), x[rank::size]),
        (distributed(built_in.adam(0.01), strategy="sharded"), x[rank::size]),
    ]:
        model = nnx.Linear(5, 7, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, rule, wrt=nnx.Param)
        for _ in range(3):
            step(model, optimizer, rows)
        found.append(nnx.state(model))
        assert_close(found[-1], found[0])


def test_flax_nnx_keeps_its_loop(run_jax):
    run_jax(2, with_nnx)
