"""Workers of a parameter server that do not wait for each other."""

import contextlib
import copy
import io
import os
import re
import runpy
import signal
import sys
from pathlib import Path

import pytest
import torch
from shared_support import eventually
from taking_turns import Turns
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch_support import assert_close, assert_identical, batch, digest, loss, mlp, rank, start

import libddp
import libddp.torch

EXAMPLES = Path(__file__).parents[2] / "examples"


def accuracy(name, *arguments):
    """None on the ranks that print nothing."""
    sys.argv = [str(EXAMPLES / name), "--epochs", "6", *arguments]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(sys.argv[0], run_name="__main__")
    found = re.search(r"test accuracy: ([\d.]+)%", output.getvalue())
    return found and float(found[1])


def accuracy_in_turns(staleness, length):
    turns = Turns(length)
    with (
        register_optimizer_step_pre_hook(turns.before_update),
        register_optimizer_step_post_hook(turns.after_update),
    ):
        return accuracy("strategies.py", "--strategy=parameter_server", f"--staleness={staleness}")


def learn_digits():
    return accuracy("digits.py"), accuracy_in_turns(2, 2), accuracy_in_turns("unbounded", 6)


@pytest.mark.slow
def test_both_modes_come_within_a_point_of_the_digits_example(run_ranks):
    synchronous, bounded, unbounded = run_ranks(2, learn_digits)[0]
    print(synchronous, bounded, unbounded)
    assert synchronous > 95
    assert min(bounded, unbounded) >= synchronous - 1


class Counter:
    """A parameter that each update raises by 1."""

    def __init__(self, staleness):
        self.model = nn.ParameterList([torch.zeros(70)])
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1)
        self.scaler = libddp.torch.GradScaler()
        self.sync = libddp.torch.sync_gradients(
            self.model, strategy="parameter_server", optimizer=self.optimizer, staleness=staleness
        )

    def step(self, factor=1.0):
        self.optimizer.zero_grad()
        self.scaler.scale(-factor * self.model[0].sum()).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return self.model[0].min().item()


def run_ahead(folder):
    start()
    counter = Counter(staleness=None)
    with counter.sync.join(counter.optimizer):
        if rank() == 0:
            assert [counter.step() for _ in range(5)] == [1, 2, 3, 4, 5]
            counter.step(torch.inf)
            counter.sync.sit_out()
            counter.optimizer.step()
            counter.sync.drop_step()
            counter.optimizer.state_dict()
            (folder / "done").touch()
        else:
            eventually((folder / "done").exists)
            assert counter.step() == 6
    assert counter.model[0].tolist() == [6] * 70

    counter = Counter(staleness=2)
    with counter.sync.join():
        for step in range(1, 13 - 3 * rank()):
            assert counter.step() >= step + min(step - 2, 9)
    assert counter.model[0].tolist() == [21] * 70


def test_a_worker_runs_ahead_as_far_as_the_bound_lets_it(run_ranks, tmp_path):
    run_ranks(2, run_ahead, tmp_path)


def save_load_and_change():
    start()
    model = mlp(nn.BatchNorm1d(8))
    optimizer = torch.optim.Adam(model.parameters())
    options = {"strategy": "parameter_server", "optimizer": optimizer, "staleness": 1}
    sync = libddp.torch.sync_gradients(model, **options)

    def train(steps):
        for step in range(steps):
            optimizer.zero_grad()
            loss(model, batch(step + 10 * rank())).backward()
            optimizer.step()
        sync.settle()
        states = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
        libddp.world().barrier()  # or a fast worker would change what a slow one still reads
        return states

    weights, saved = train(2 + rank())
    assert saved["state"][0]["step"] == 5
    train(2)
    model.load_state_dict(weights)
    optimizer.load_state_dict(saved)
    again, state = train(0)
    assert_close([again, state["state"]], [weights, saved["state"]])

    model[0].requires_grad_(False)
    with pytest.raises(libddp.UnsupportedError, match=r"Call remove\(\)"):
        train(1)
    sync.remove()
    sync = libddp.torch.sync_gradients(model, **options)
    weights, saved = train(1)
    assert [saved["state"][index]["step"] for index in (0, 2)] == [5, 7]
    return digest(weights, saved)


def test_settled_workers_save_load_and_change_the_model(run_ranks):
    assert_identical(run_ranks(2, save_load_and_change))


def outlive_a_worker():
    start()
    counter = Counter(staleness=1)
    for step in range(6):
        if rank() == 1 and step == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        counter.step()
    counter.sync.settle()
    return counter.sync.lost_workers, counter.model[0].unique().tolist()


def test_the_others_train_on_without_a_dead_worker(run_ranks):
    with libddp.Server() as server:
        results = run_ranks(3, outlive_a_worker, env={"LIBDDP_SERVERS": server.address}, killed=[1])
    assert results == [((1,), [14]), None, ((1,), [14])]
