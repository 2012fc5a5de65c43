"""libddp.jax.Pipeline against jax.value_and_grad of the whole model on whole batches."""

import math
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax_support import assert_close, on_host, place
from pipeline_support import accuracy_of_example, run_page
from spreading import spread

import libddp
import libddp.jax as lj
from libddp.jax._pipeline._passes import Stage

OPTIMIZER = optax.sgd(0.1, momentum=0.9)


def embed(table, tokens):
    return table[tokens], {"tokens": tokens, "mask": tokens > 1, "nothing": None}


def mix(params, x):
    hidden, extra = x
    return hidden + jnp.tanh(hidden @ params["w"] + params["b"]) * extra["mask"][..., None], extra


def head(table, x):
    return x[0] @ table.T + jax.nn.one_hot(x[1]["tokens"], 9)


LAYERS = [lj.Layer(embed, "table"), lj.Layer(mix, "a"), lj.Layer(mix, "b"), lj.Layer(head, "table")]


def initial(seed=0):
    random = np.random.default_rng(seed)
    table, *rest = (random.standard_normal(s, np.float32) / 3 for s in [(9, 5), *[(5, 5), 5] * 2])
    return {"table": table, "a": {"w": rest[0], "b": rest[1]}, "b": {"w": rest[2], "b": rest[3]}}


def text(step, samples=7, length=3):
    tokens, labels = np.random.default_rng(step).integers(9, size=(2, samples, length), dtype="i4")
    labels[labels < 3] = -1
    labels[-1] = -1  # so that a micro-batch has a NaN loss and weight 0
    return tokens, labels


def token_loss(logits, labels):
    terms = -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, 9)).sum()
    return terms / (labels >= 0).sum(), (labels >= 0).sum()


def whole_model(params, x):
    for layer in LAYERS:
        x = layer.apply(params[layer.name], x)
    return x


@jax.jit
def whole_gradients(params, tokens, labels):
    return jax.value_and_grad(lambda p: token_loss(whole_model(p, tokens), labels)[0])(params)


@jax.jit
def update(params, state, gradients):
    updates, state = OPTIMIZER.update(gradients, state)
    return optax.apply_updates(params, updates), state


def one_process():
    params, losses = initial(), []
    state, clip = OPTIMIZER.init(params), jax.jit(optax.clip_by_global_norm(0.5).update)
    for step in range(100):
        loss, gradients = whole_gradients(params, *text(step))
        params, state = update(params, state, clip(gradients, None)[0])
        losses.append(float(loss))
    other = text(0, samples=6, length=700)
    others = whole_gradients(params, *other), jax.jit(whole_model)(params, other[0])
    return on_host((losses, params, state, *others))


@pytest.fixture(scope="module")
def expected(run_jax):
    return run_jax(1, one_process)[0]


def share_of(pipeline, data, step):
    """Unequal shares. In every third step the first replica has none."""
    if pipeline.replicas == 1:
        return data
    cut = 0 if step % 3 == 2 else 3
    if pipeline.replica == 1:
        return [array[cut:] for array in data]
    return [array[:cut] if cut else None for array in data]


def follow_one_process(expected, stages, schedule, enter):
    enter()
    pipeline = lj.Pipeline(
        LAYERS, initial(), token_loss, micro_batches=4, stages=stages, schedule=schedule
    )
    params = pipeline.scatter(initial(seed=0 if pipeline.replica == 0 else 1))
    state, losses = OPTIMIZER.init(params), []
    for step in range(100):
        data = share_of(pipeline, text(step), step)
        loss, gradients = pipeline.value_and_grad(params, *data, clip=0.5)
        params, state = update(params, state, gradients)
        losses.append(np.asarray(loss))
        if step == 50:
            params, state = pipeline.scatter(on_host(pipeline.gather((params, state))))
    assert_close((losses, *pipeline.gather((params, state))), expected[:3], 1e-4)
    return len({pipeline.comm.host(rank) for rank in range(pipeline.comm.size)})


@pytest.mark.parametrize(
    ("hosts", "stages", "schedule"), [("aa", 2, "gpipe"), ("aab", 3, "1f1b"), ("aabb", 2, "1f1b")]
)
def test_100_steps_follow_one_process(run_jax, expected, hosts, stages, schedule):
    with spread(hosts) as (enter, env):
        found = run_jax(len(hosts), follow_one_process, expected, stages, schedule, enter, env=env)
    assert set(found) == {len(set(hosts))}


def other_calls(expected):
    _, whole, _, (loss, gradients), logits = expected
    pipeline = lj.Pipeline(LAYERS, whole, token_loss, micro_batches=3, sample=text(0)[0])
    params, (tokens, labels) = pipeline.scatter(whole), text(0, samples=6, length=700)
    assert_close(pipeline.predict(params, tokens, everywhere=True), logits)
    assert (pipeline.predict(params, tokens) is None) == (pipeline.stage == 0)
    assert pipeline.evaluate(params, tokens, labels) == pytest.approx(loss, rel=1e-5)
    assert pipeline.last_weight == (labels >= 0).sum()
    pipeline.value_and_grad(params, *text(0, samples=6))  # so that the next shapes do not fit
    assert pipeline.value_and_grad(params, tokens[:2], labels[:2], accumulate=True)[1] is None
    _, found = pipeline.value_and_grad(params, tokens[2:], labels[2:])
    assert_close(pipeline.gather(found), gradients)
    loss, found = pipeline.value_and_grad(params, None)
    assert math.isnan(loss) and not any(np.any(leaf) for leaf in jax.tree.leaves(on_host(found)))

    weights = {"w": jnp.ones((5, 7))}
    stage = Stage([lj.Layer(lambda w, x: jnp.tanh(x @ w), "w")], 0, False, None)
    _, saved = jax.eval_shape(
        lambda w, x: stage.record(False, w, x, None, None, 0), weights, logits[0, :2, :5]
    )
    assert {leaf.shape for leaf in saved.residuals} == {(2, 5), (2, 7)}  # and no copy of w

    def noise(_, x, key):
        return x + jax.random.uniform(key, x.shape)

    noisy = lj.Pipeline([lj.Layer(noise, is_random=True)] * 2, {}, micro_batches=2)
    draws = [
        np.asarray(noisy.predict({}, np.zeros(2), key=jax.random.key(seed), everywhere=True))
        for seed in (0, 0, 1)
    ]
    assert (draws[0] == draws[1]).all() and len(set(np.concatenate(draws))) == 4


def test_prediction_evaluation_accumulation_and_keys(run_jax, expected):
    run_jax(2, other_calls, expected)


def refuse_raise_and_die():
    rank, _ = place()
    whole, (tokens, labels) = initial(), text(0, samples=8)

    def refused(error, match, model=LAYERS, params=whole, **options):
        with pytest.raises(error, match=match):
            lj.Pipeline(model, params, token_loss, **{"micro_batches": 4} | options)

    refused(libddp.ArgumentError, "3 stages but only 2 layers", LAYERS[:2])
    refused(libddp.ArgumentError, "No layer has the name 'params'", params={"params": whole})
    refused(libddp.MismatchError, "Rank 1 has micro_batches=2", micro_batches=1 + rank)
    misfit = whole | {"b": {"w": np.zeros((4, 5), np.float32), "b": whole["b"]["b"]}}
    parts = [LAYERS[:2], LAYERS[2:3], LAYERS[3:]]
    shapes = r"Stage 1 cannot take float32\[8, 3, 5\], .* from stage 0"
    refused(libddp.MismatchError, shapes, parts, misfit, sample=tokens)

    pipeline = lj.Pipeline(parts, whole, token_loss, micro_batches=4)
    params = pipeline.scatter(whole)
    with pytest.raises(libddp.ArgumentError, match=r"Pass what pipeline\.scatter"):
        pipeline.evaluate(whole, tokens, labels)
    with pytest.raises(libddp.StateError, match="outside of jit"):
        jax.eval_shape(pipeline.evaluate, params, tokens, labels)
    with pytest.raises(TypeError if rank == 1 else libddp.StepCancelled, match=r"stage 1 \(rank 1"):
        pipeline.value_and_grad(pipeline.scatter(misfit), tokens, labels)
    loss, _ = pipeline.value_and_grad(params, tokens, labels)

    def die(x):
        os.kill(os.getpid(), signal.SIGKILL)

    doomed = lj.Pipeline([jnp.sin, die, jnp.sin], {}, micro_batches=2)
    with pytest.raises(libddp.Error, match=r"lost stage 1 \(rank 1\)"):
        doomed.predict({}, np.ones(4))
    return loss


def test_refusals_and_failures_reach_every_rank(run_jax):
    first, _, last = run_jax(3, refuse_raise_and_die, killed=[1])
    assert first == last and 1 < first < 3


def run_flax_and_examples():
    from flax import linen as nn

    shared, x = nn.Dense(3), np.ones((2, 3), np.float32)
    model = nn.Sequential(
        [shared, lambda y: (y, 2 * y), jnp.add, shared, nn.Dropout(0.5, (), False)]
    )
    whole = {"layers_0": {"kernel": np.eye(3, dtype="f4") / 3, "bias": np.ones(3, "f4")}}
    stages = lj.split_sequential(model, whole, 2, costs=[1, 1, 1, 1, 0])
    pipeline = lj.Pipeline(stages, whole, micro_batches=1)
    found = pipeline.predict(pipeline.scatter(whole), x, key=jax.random.key(1), everywhere=True)
    kept = nn.Sequential(model.layers[:-1]).apply({"params": whole}, x)
    assert_close(np.unique(found), np.array([0, 2 * kept[0, 0]]))

    run_page("JAX")
    return accuracy_of_example("pipeline_jax.py")


def test_flax_the_page_and_the_example_run(run_jax):
    assert run_jax(2, run_flax_and_examples)[0] > 90
