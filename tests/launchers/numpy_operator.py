"""An operator with no framework, whose processes start quickly."""

import numpy as np

from libddp.trainer import Operator, get_loader

INPUTS = np.random.default_rng(0).normal(size=(23, 3))
TARGETS = INPUTS @ [1.0, -2.0, 0.5]


class Line(Operator):
    """Least squares with momentum. Noise makes the result depend on each rank's random state."""

    noise = 0.1

    def setup(self):
        self.weights, self.velocity, self.seen = np.zeros(3), np.zeros(3), 0
        data, size = list(zip(INPUTS, TARGETS, strict=True)), self.settings.train_batch_size
        self.train_loader = get_loader(data, size, bool(self.noise), framework="numpy")
        self.validation_loader = get_loader(data, size, framework="numpy")

    def train_step(self, batches):
        total = np.zeros(4)
        metrics = [self.validate_batch(part.batch) for part in batches]
        for (inputs, targets), count in batches:
            errors = inputs @ self.weights - targets + self.noise * np.random.randn(len(targets))
            total += [*(errors @ inputs), count]
        self.comm.allreduce(total)
        self.velocity = 0.5 * self.velocity + total[:3] / total[3]
        self.weights = self.weights - 0.05 * self.velocity
        self.seen += int(total[3])
        return metrics

    def validate_batch(self, batch):
        inputs, targets = batch
        return {"loss": np.mean((inputs @ self.weights - targets) ** 2)}

    def get_parameters(self):
        return {"weights": self.weights.copy()}

    def set_parameters(self, parameters):
        self.weights = np.array(parameters["weights"])

    def training_state(self):
        return {"velocity": self.velocity}

    def load_training_state(self, state):
        self.velocity = np.array(state["velocity"])

    def custom_state(self):
        return {"seen": self.seen}

    def load_custom_state(self, state):
        self.seen = state["seen"]


class ExactLine(Line):
    noise = 0
