"""Spreads a Flax model's layers over the ranks, and streams micro-batches through them.

ddp run -n 2 python examples/pipeline_jax.py
ddp run -n 4 python examples/pipeline_jax.py --stages 2
"""

import argparse
from typing import Any

import jax
import numpy as np
import optax
from flax import linen as nn

import libddp.jax


def mean_loss(logits: jax.Array, labels: jax.Array) -> Any:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description="Learn whether a point lies inside a circle.")
    parser.add_argument("--stages", type=int, help="further ranks form replicas (default: all)")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()

    random = np.random.default_rng(0)  # the same data everywhere; each replica takes its share
    points = random.standard_normal((options.steps + 10, 48, 2), np.float32)
    labels = (np.linalg.norm(points, axis=-1) < 1.2).astype(np.int32)
    hidden: list[Any] = [layer for _ in range(3) for layer in (nn.Dense(32), nn.relu)]
    model = nn.Sequential([*hidden, nn.Dense(2)])
    whole = jax.jit(model.init)(jax.random.key(0), points[0])["params"]

    pipeline = libddp.jax.Pipeline(
        model, whole, mean_loss, micro_batches=4, stages=options.stages, sample=points[0]
    )
    params = pipeline.scatter(whole)
    optimizer = optax.adam(0.01)
    state = jax.jit(optimizer.init)(params)

    @jax.jit
    def update(params: Any, state: Any, gradients: Any) -> tuple[Any, Any]:
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    share = slice(pipeline.replica, None, pipeline.replicas)
    for step in range(options.steps):
        batch = points[step, share], labels[step, share]
        loss, gradients = pipeline.value_and_grad(params, *batch, clip=1.0)
        params, state = update(params, state, gradients)
        if pipeline.comm.rank == 0 and step % 10 == 0:
            print(f"step {step}: loss {loss:.4f}")

    logits = pipeline.predict(params, points[-10:].reshape(-1, 2), everywhere=True)
    if pipeline.comm.rank == 0:
        print(f"test accuracy: {(np.asarray(logits).argmax(1) == labels[-10:].ravel()).mean():.1%}")


if __name__ == "__main__":
    main()
