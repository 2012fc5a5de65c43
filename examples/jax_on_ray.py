"""Trains a JAX model on Ray's actors, and brings its parameters back to the driver.

It uses the cluster that RAY_ADDRESS names, or else starts one on this machine.

python examples/jax_on_ray.py
python examples/jax_on_ray.py --workers 4 --strategy sharded --output digits.safetensors
"""

import argparse
import functools
from typing import Any

import jax
import numpy as np
import optax
import ray
from sklearn.datasets import load_digits

from libddp.jax import Layer
from libddp.ray import WorkerGroup
from libddp.trainer import Config, JaxOperator, get_loader


def dense(params: Any, x: Any) -> Any:
    return x @ params["weights"] + params["bias"]


def cross_entropy(logits: Any, labels: Any) -> Any:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


class Digits(JaxOperator):
    def __init__(self, samples: list[Any], config: Config) -> None:
        self.samples = samples
        super().__init__(config)

    def setup(self) -> None:
        random = np.random.default_rng(0)
        self.model = [Layer(dense, "hidden"), jax.nn.relu, Layer(dense, "output")]
        self.params = {
            name: {"weights": random.normal(0, 0.1, shape), "bias": np.zeros(shape[1])}
            for name, shape in {"hidden": (64, 128), "output": (128, 10)}.items()
        }
        self.loss_fn = cross_entropy
        self.metrics = {"accuracy": lambda logits, labels: (logits.argmax(1) == labels).mean()}
        size = self.settings.train_batch_size
        self.train_loader = get_loader(self.samples[360:], size, shuffle=True, drop_last=True)
        self.validation_loader = get_loader(self.samples[:360], 360)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on handwritten digits with JAX on Ray.")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--strategy", default="allreduce")
    parser.add_argument("--output", help="a safetensors file for the parameters")
    options = parser.parse_args()
    adamw = {"name": "optax.adamw", "params": {"learning_rate": 0.01}}
    config = Config(optimizer=adamw, strategy=options.strategy)

    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    samples = [(images[i].astype(np.float32) / 16, labels[i]) for i in order]

    ray.init()
    with WorkerGroup(options.workers) as group:
        group.setup(functools.partial(Digits, samples), config)
        for epoch in range(options.epochs):
            print(f"epoch {epoch + 1}: loss {group.train()['loss']:.4f}", flush=True)
        print(f"test accuracy: {group.validate()['accuracy']:.1%}")
        if options.output:
            group.save_parameters(options.output)


if __name__ == "__main__":
    main()
