"""One JAX training loop, and the strategy as one word.

ddp run -n 2 python examples/strategies_jax.py sharded
ddp run -n 2 --servers 1 python examples/strategies_jax.py byteps
ddp run -n 2 --servers 1 python examples/strategies_jax.py parameter_server --staleness 2
"""

import argparse
from typing import Any

import jax
import numpy as np
import optax

import libddp.jax
from libddp.jax.optax import adamw, distributed

STEPS, BATCH = 300, 192  # the batch is over all ranks


def predict(params: Any, images: Any) -> Any:
    return jax.nn.relu(images @ params["hidden"] + params["bias"]) @ params["output"]


def train(images: Any, labels: Any, strategy: Any, staleness: int | None = 0) -> Any:
    world = libddp.jax.world()
    random = np.random.default_rng(0)  # so all ranks start alike
    shapes = {"hidden": (64, 128), "bias": (128,), "output": (128, 10)}
    params = {name: random.normal(0, 0.1, size).astype(np.float32) for name, size in shapes.items()}
    rule = adamw(optax.cosine_decay_schedule(0.01, STEPS), weight_decay=0.1)
    optimizer = distributed(rule, strategy=strategy, staleness=staleness)
    state = optimizer.init(params)

    def loss(params: Any, images: Any, labels: Any) -> Any:
        logits = predict(params, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @libddp.jax.jit
    def step(params: Any, state: Any, images: Any, labels: Any) -> tuple[Any, Any]:
        gradients = jax.grad(loss)(params, images, labels)
        updates, state = optimizer.update(gradients, state, params, weight=len(labels))
        return optax.apply_updates(params, updates), state

    for _ in range(STEPS):
        share = random.integers(len(labels), size=BATCH)[world.rank :: world.size]
        params, state = step(params, state, images[share], labels[share])
    params, state = optimizer.settle(state, params)  # with staleness, the ranks' differ until now
    return params


def digits() -> tuple[Any, Any]:
    """The images and labels to train on, and those to test with."""
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    parts = np.split(np.random.default_rng(0).permutation(len(labels)), [1200])
    training, test = ((images[part].astype(np.float32) / 16, labels[part]) for part in parts)
    return training, test


def accuracy(params: Any, images: Any, labels: Any) -> float:
    return float(np.mean(np.argmax(jax.jit(predict)(params, images), axis=1) == labels))


def bound(text: str) -> int | None:
    return None if text == "unbounded" else int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on handwritten digits, by any strategy.")
    parser.add_argument("strategy", help="allreduce, sharded, parameter_server or byteps")
    parser.add_argument("--staleness", type=bound, default=0, help="a number, or 'unbounded'")
    options = parser.parse_args()
    (images, labels), test = digits()
    params = train(images, labels, options.strategy, options.staleness)
    if libddp.jax.world().rank == 0:
        print(f"test accuracy: {accuracy(params, *test):.1%}")


if __name__ == "__main__":
    main()
