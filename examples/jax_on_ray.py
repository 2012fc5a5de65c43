"""Trains a JAX model on Ray actors, and brings its parameters back to the driver.

python examples/jax_on_ray.py                     # on the cluster that RAY_ADDRESS names, or a new one
python examples/jax_on_ray.py --strategy sharded  # or any other key of the config
"""

from typing import Any

import jax
import numpy as np
import optax

import libddp.ray
from libddp.jax import Layer
from libddp.trainer import Config, JaxOperator, get_loader


class Settings(Config):
    workers: int = 2


def dense(params: Any, x: Any) -> Any:
    return x @ params["weights"] + params["bias"]


class Digits(JaxOperator):
    def setup(self) -> None:
        random = np.random.default_rng(0)
        self.model = [Layer(dense, "hidden"), jax.nn.relu, Layer(dense, "output")]
        self.params = {
            name: {"weights": random.normal(0, 0.1, shape), "bias": np.zeros(shape[1])}
            for name, shape in {"hidden": (64, 128), "output": (128, 10)}.items()
        }
        self.loss_fn = lambda logits, labels: optax.softmax_cross_entropy_with_integer_labels(
            logits, labels
        ).mean()
        self.metrics = {"accuracy": lambda logits, labels: (logits.argmax(1) == labels).mean()}
        samples = self.config.samples
        self.train_loader = get_loader(samples[360:], self.settings.train_batch_size, shuffle=True)
        self.validation_loader = get_loader(samples[:360], self.settings.eval_batch_size)
