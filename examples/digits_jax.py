"""Learns to read scikit-learn's handwritten digits with Flax and Optax, on any number of ranks.

python examples/digits_jax.py
ddp run -n 2 python examples/digits_jax.py
"""

import argparse
from typing import Any

import jax
import numpy as np
import optax
from flax import linen as nn
from sklearn.datasets import load_digits

import libddp.jax
from libddp.jax.optax import distributed

BATCH = 64  # over all ranks, so that their number does not change what is learned


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small network on handwritten digits.")
    parser.add_argument("--epochs", type=int, default=15)
    options = parser.parse_args()
    world = libddp.jax.world()

    random = np.random.default_rng(0)  # all ranks shuffle alike, and each takes its share
    digits = load_digits()
    images, labels = digits.data.astype(np.float32) / 16, digits.target
    test, train = np.split(random.permutation(len(labels)), [360])

    model = nn.Sequential([nn.Dense(128), nn.relu, nn.Dense(10)])
    params = jax.jit(model.init)(jax.random.key(world.rank), images[:1])
    params = libddp.jax.broadcast_parameters(params)
    optimizer = distributed(optax.adam(0.01), clip=1.0)
    state = optimizer.init(params)

    @libddp.jax.jit
    def step(params: Any, state: Any, images: jax.Array, labels: jax.Array) -> tuple[Any, Any, Any]:
        def mean_loss(params: Any) -> Any:
            logits = model.apply(params, images)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        loss, gradients = jax.value_and_grad(mean_loss)(params)
        # Shares may differ in size.
        updates, state = optimizer.update(gradients, state, params, weight=len(labels))
        return optax.apply_updates(params, updates), state, libddp.jax.psum(loss * len(labels))

    for epoch in range(options.epochs):
        losses = []
        for batch in np.split(random.permutation(train), range(BATCH, len(train), BATCH)):
            share = batch[world.rank :: world.size]
            params, state, loss = step(params, state, images[share], labels[share])
            losses.append(loss)
        if world.rank == 0:
            print(f"epoch {epoch + 1}: loss {np.sum(losses) / len(train):.4f}", flush=True)

    if world.rank == 0:
        correct = np.argmax(jax.jit(model.apply)(params, images[test]), axis=1) == labels[test]
        print(f"test accuracy: {correct.mean():.1%} (ranks: {world.size})")


if __name__ == "__main__":
    main()
