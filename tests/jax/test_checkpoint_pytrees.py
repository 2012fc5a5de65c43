"""Checkpoints of JAX's, Optax's and Flax's state."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import libddp
from libddp.jax.optax import distributed
from libddp.trainer import CheckpointError, Checkpoints, get_loader, load_weights
from libddp.trainer.checkpoint import dumps, loads


def train(folder, until):
    optimizer = distributed(optax.chain(optax.clip_by_global_norm(0.5), optax.adam(0.1)))
    params = {"layer": {"kernel": jnp.ones((3, 1)), "bias": jnp.zeros(1)}}
    loader = get_loader(np.random.default_rng(0).normal(size=(16, 3)), 2, shuffle=True)
    state = {"model": params, "optimizer": optimizer.init(params), "loader": loader}
    own = {"key": jax.random.key(libddp.world().rank)}

    @jax.jit
    def update(params, moments, key, batch):
        def loss(params):
            noisy = batch + jax.random.normal(key, batch.shape)
            return jnp.square(noisy @ params["layer"]["kernel"] + params["layer"]["bias"]).mean()

        updates, moments = optimizer.update(jax.grad(loss)(params), moments, params)
        return optax.apply_updates(params, updates), moments, jax.random.fold_in(key, 1)

    checkpoints = Checkpoints(folder)
    step = resumed.step if (resumed := checkpoints.load(state, per_rank=own)) else 0
    while True:
        for batch in loader:
            state["model"], state["optimizer"], own["key"] = update(
                state["model"], state["optimizer"], own["key"], batch
            )
            if (step := step + 1) == until:
                path = checkpoints.save(state, step, per_rank=own).path
                return safetensors.numpy.load_file(path / "model.safetensors"), path, params


def resume_in_mid_epoch(folder):
    unbroken, _, _ = train(folder / "unbroken", 6)
    early, _, _ = train(folder / "resumed", 3)
    resumed, path, template = train(folder / "resumed", 6)
    assert set(resumed) == {"layer.kernel", "layer.bias"}
    for name in resumed:
        assert resumed[name].tobytes() == unbroken[name].tobytes() != early[name].tobytes()
    kernel = load_weights(template, path)["layer"]["kernel"]
    assert isinstance(kernel, jax.Array) and (kernel == resumed["layer.kernel"]).all()
    assert "torch" not in sys.modules


def restore_types():
    from flax import core, nnx
    from flax.training.train_state import TrainState

    sgd = optax.sgd(0.1, momentum=0.9)

    def trees(n):
        params = core.freeze({"w": jnp.full(2, n, jnp.bfloat16)})
        return {
            "linen": TrainState.create(apply_fn=None, params=params, tx=sgd).replace(step=n),
            "nnx": nnx.state(nnx.Linear(1, 2, rngs=nnx.Rngs(n))),
            "weak": jnp.asarray(n / 3),
            "keys": jax.random.split(jax.random.key(n, impl="rbg")),
        }

    def described(tree):
        return jax.tree.structure(tree), [repr(leaf) for leaf in jax.tree.leaves(tree)]

    saved = dumps(trees(2))
    assert described(loads(saved, trees(1))) == described(trees(2)) != described(trees(1))
    assert loads(saved)["linen"]["params"]["w"].dtype == jnp.bfloat16
    shapes = jax.eval_shape(lambda: trees(1))
    assert described(loads(saved, shapes)) == described(trees(2))
    on_device = jax.device_put(jnp.zeros(2), jax.devices()[0])
    assert loads(dumps(np.ones(2, np.float32)), on_device).committed
    with pytest.raises(CheckpointError, match=r"lacks 'count', 'mu', 'nu', and also has 'trace'"):
        loads(dumps(sgd.init(on_device)), optax.adam(0.1).init(on_device))


def test_a_jitted_loop_resumes_to_the_same_bits(run_jax, tmp_path):
    run_jax(2, resume_in_mid_epoch, tmp_path)


def test_pytrees_come_back_in_the_templates_types(run_jax):
    run_jax(1, restore_types)
