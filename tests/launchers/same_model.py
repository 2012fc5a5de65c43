"""Holds the model that a script gave under a launcher to a plain loop's and to other runs'."""

import functools
import json
import os
from pathlib import Path

import numpy as np
import pytest
from numpy_operator import INPUTS, TARGETS

# PyTorch takes each of a dozen processes several seconds to import.
FRAMEWORK = "torch" if os.environ.get("DDP_TEST_TORCH_SCRIPT") else "numpy"
_first_on_two_ranks = {}


def arguments(folder, ranks, framework=FRAMEWORK):
    script = Path(__file__).with_name(f"{framework}_script.py")
    return [str(script), "epochs=3", f"train_batch_size={8 // ranks}", f"output_dir={folder}"]


def plain_numpy(batch_size=8, steps=9):
    weights, velocity = np.zeros(3), np.zeros(3)
    for start in np.resize(np.arange(0, len(INPUTS), batch_size), steps):
        inputs, targets = INPUTS[start : start + batch_size], TARGETS[start : start + batch_size]
        velocity = 0.5 * velocity + (inputs @ weights - targets) @ inputs / len(targets)
        weights -= 0.05 * velocity
    return weights


@functools.cache
def plain_pytorch():
    import torch
    from torch_script import make

    import libddp

    data, model = make()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    for epoch in range(3):
        order = libddp.Sampler(len(data), batch_size=8, ranks=1, shuffle=True, seed=0, epoch=epoch)
        for step in range(order.steps):
            inputs, targets = data[list(order.batch(step, 0))]
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()


def assert_same_model(folder, ranks, framework=FRAMEWORK):
    models = [json.loads(path.read_text()) for path in folder.glob("rank-*.json")]
    assert models == [models[0]] * ranks
    expected = plain_pytorch() if framework == "torch" else plain_numpy()
    assert models[0] == pytest.approx(expected, abs=1e-5)
    if ranks == 2:
        assert models[0] == _first_on_two_ranks.setdefault(framework, models[0])
