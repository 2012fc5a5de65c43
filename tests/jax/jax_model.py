"""A small model whose leaves divide evenly among no number of ranks, and its one-process oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

ROWS = 24
SHAPES = {"hidden": {"w": (5, 37), "b": (37,)}, "out": {"w": (37, 3), "gain": ()}}
SMALL_BUCKETS = {"LIBDDP_BUCKET_BYTES": 800}


def initial():
    random = np.random.default_rng(0)
    return jax.tree.map(
        lambda shape: np.asarray(random.normal(size=shape) / 2, np.float32),
        SHAPES,
        is_leaf=lambda node: isinstance(node, tuple),
    )


def batch(step):
    inputs = np.random.default_rng(100 + step).normal(size=(ROWS, 5))
    return np.hstack([inputs, np.sin(inputs[:, :3] + inputs[:, 2:])]).astype(np.float32)


def loss_of(params, rows, mask):
    hidden = jnp.tanh(rows[:, :5] @ params["hidden"]["w"] + params["hidden"]["b"])
    outputs = hidden @ params["out"]["w"] * params["out"]["gain"]
    return (jnp.square(outputs - rows[:, 5:]).sum(1) * mask).sum() / mask.sum()


# Compiled once in each process, however many optimizers it tries.
gradients_of = jax.jit(jax.grad(lambda params, rows, mask, k: loss_of(params, rows, mask) * k))


def mask_of(step, part, parts):
    """Which rows are a part's. In step 1 the last part has none, so its gradient is NaN."""
    owners = np.random.default_rng(step).integers(parts - (step == 1 and parts > 1), size=ROWS)
    return (owners == part).astype(np.float32)


def stepper(optimizer):
    """The one loop for every strategy, and for plain Optax."""

    @jax.jit
    def update(params, state, gradients, **extra):
        updates, state = optimizer.update(gradients, state, params, **extra)
        return optax.apply_updates(params, updates), state

    def step(params, state, number, part=0, parts=None, poison=1.0):
        mask = mask_of(number, part, parts or 1)
        factor = np.float32(poison) * np.asarray(getattr(state, "loss_scale", np.float32(1)))
        gradients = gradients_of(params, batch(number), mask, factor)
        return update(params, state, gradients, **({"weight": mask.sum()} if parts else {}))

    step.update = update
    return step


def alone(optimizer, steps):
    """The parameters and the state of plain Optax, on whole batches."""
    step, params = stepper(optimizer), initial()
    state = jax.jit(optimizer.init)(params)
    for number in steps:
        params, state = step(params, state, number)
    return jax.device_get((params, state))
