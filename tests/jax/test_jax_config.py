"""A config names Optax's optimizers and schedules."""

import numpy as np
import pytest

from libddp.trainer import Config, ConfigError


def test_a_named_schedule_drives_a_named_optimizer():
    ramp = {"init_value": "2e0", "end_value": 0, "transition_steps": 2}
    config = Config(
        optimizer="optax.sgd", scheduler={"name": "optax.linear_schedule", "params": ramp}
    )
    optimizer = config.optimizer.build(learning_rate=config.scheduler.build())
    state, updates = optimizer.init(np.zeros(())), []
    for _ in range(3):
        update, state = optimizer.update(np.ones((), np.float32), state)
        updates.append(float(update))
    assert updates == [-2, -1, 0]


def test_a_name_from_pytorch_gets_a_suggestion():
    with pytest.raises(ConfigError, match="Did you mean 'learning_rate'"):
        Config(optimizer={"name": "optax.adamw", "params": {"lr": 0.1}})
