"""Runs any_launcher.py under a launcher, and holds its model to plain PyTorch's."""

import functools
import json
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("any_launcher.py")
_first_on_two_ranks = []


def arguments(folder, ranks):
    return [str(SCRIPT), "epochs=3", f"train_batch_size={8 // ranks}", f"output_dir={folder}"]


@functools.cache
def plain_pytorch():
    import torch
    from any_launcher import make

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


def assert_same_model(folder, ranks):
    models = [json.loads(path.read_text()) for path in folder.glob("rank-*.json")]
    assert models == [models[0]] * ranks
    assert models[0] == pytest.approx(plain_pytorch(), abs=1e-5)
    if ranks == 2:
        _first_on_two_ranks[:] = _first_on_two_ranks or models[0]
        assert models[0] == _first_on_two_ranks
