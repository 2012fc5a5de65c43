"""Custom steps, and what happens when one rank raises."""

import re
import subprocess
import sys
import time

import pytest
import torch
from torch import nn
from trainer_support import (
    PRELOAD,
    STRATEGIES,
    assert_close,
    batches_of,
    make_data,
    make_model,
    sgd,
    train_plainly,
)

import libddp
from libddp.trainer import Config, Sum, TorchOperator, Trainer, get_loader


def penalised(scores, labels):
    return nn.functional.cross_entropy(scores, labels) + 0.1 * scores.square().mean()


class Averaging(TorchOperator):
    """Has its own loss, and keeps a moving average of one bias."""

    def setup(self):
        self.model = make_model()
        self.optimizer = sgd(self.model)
        self.train_loader = get_loader(make_data(20), 4)
        self.validation_loader = get_loader(make_data(9, seed=2), 2)
        self.average = torch.zeros(13)

    def compute_gradients(self, batch):
        loss = penalised(self.model(batch[0]), batch[1])
        self.backward(loss)
        return {"loss": loss, "seen": Sum(len(batch[1]))}

    def apply_gradients(self):
        super().apply_gradients()
        self.average.lerp_(self.model[0].bias.detach(), 0.5)

    def validate_batch(self, batch):
        return {"loss": penalised(self.model(batch[0]), batch[1]), "seen": Sum(len(batch[1]))}

    def custom_state(self):
        return {"average": self.average.clone()}

    def load_custom_state(self, state):
        self.average.copy_(state["average"])


def with_custom_steps(strategy, folder):
    config, plain, average = Config(strategy=strategy), make_model(), torch.zeros(13)
    batches = batches_of(make_data(20), 8)
    train_plainly(
        plain,
        sgd(plain),
        batches,
        3,
        loss_fn=penalised,
        after_step=lambda: average.lerp_(plain[0].bias.detach(), 0.5),
    )

    operator = Averaging(config)
    assert operator.train(2)["seen"] == 16
    assert operator.train(2)["seen"] == 12
    assert (operator.epoch, operator.steps, operator.train(0)) == (1, 4, {})
    state = operator.state_dict()
    operator.save(folder)
    loaded = Averaging(config)
    assert not loaded.load(folder / "nothing") and loaded.load(folder)
    operator.train(4)
    operator.load_state_dict(state)
    for resumed in operator, loaded:
        assert resumed.train()["seen"] == 12
        assert resumed.train()["seen"] == 20
        assert_close(resumed.get_parameters(), plain)
        torch.testing.assert_close(resumed.average, average)

    inputs, labels = make_data(9, seed=2).tensors
    expected = {"loss": penalised(plain(inputs), labels).item(), "seen": 9}
    assert operator.validate() == pytest.approx(expected)
    assert operator.validate(1)["seen"] == 4

    other, fresh = make_model(seed=9), Averaging(config)
    fresh.set_parameters({name: value.numpy() for name, value in other.state_dict().items()})
    fresh.train()
    train_plainly(other, sgd(other), batches, 1, loss_fn=penalised)
    assert_close(fresh.get_parameters(), other)


@pytest.mark.parametrize("strategy", [name for name in STRATEGIES if name != "pipeline"])
def test_custom_steps_follow_one_process_and_resume(run_ranks, tmp_path, strategy):
    run_ranks(2, with_custom_steps, strategy, tmp_path, preload=PRELOAD)


def leaving_batches_out(strategy):
    batches = batches_of(make_data(32), 4)
    left_out = [batches[index][0] for index in (1, 3, 4, 7)]

    class Choosy(Averaging):
        def compute_gradients(self, batch):
            if any(batch[0].equal(inputs) for inputs in left_out):
                return {}
            return super().compute_gradients(batch)

    operator, plain = Choosy(Config(accumulation_steps=2, strategy=strategy)), make_model()
    operator.train_loader = batches[operator.comm.rank :: 2]
    assert operator.train()["seen"] == 16
    kept = [[batches[0], batches[2]], [batches[5], batches[6]]]
    whole = [tuple(map(torch.cat, zip(*step, strict=True))) for step in kept]
    train_plainly(plain, sgd(plain), whole, 1, loss_fn=penalised)
    assert_close(operator.get_parameters(), plain)


@pytest.mark.parametrize("strategy", ["allreduce", "sharded"])
def test_a_custom_step_may_leave_a_batch_out(run_ranks, strategy):
    run_ranks(2, leaving_batches_out, strategy, preload=PRELOAD)


def raising_on_one_rank(strategy, folder):
    """The failed rank lives on until the other has its error, as in a notebook or an actor."""
    world = libddp.world()
    for place in "forward", "backward", "validation":
        comm, model, calls = world.split(0), make_model(), []

        def fail(*_, calls=calls):
            calls.append(None)
            if world.rank == 1 and len(calls) > 5:
                raise ValueError("bad\0 \udc80 sample")

        def loss_fn(scores, labels, place=place, fail=fail):
            if place == "backward" and scores.requires_grad:
                scores.register_hook(fail)
            elif place == ("forward" if scores.requires_grad else "validation"):
                fail()
            return nn.functional.cross_entropy(scores, labels)

        trainer = Trainer(model, loss_fn, sgd(model), comm=comm, strategy=strategy, progress=False)
        loaders = (get_loader(make_data(64), 4, comm=comm) for _ in range(2))
        with pytest.raises(ValueError if world.rank == 1 else libddp.AbortedError, match="bad"):
            trainer.train(3, *loaders)
        if world.rank == 0:
            (folder / place).touch()
        while not (folder / place).exists():
            time.sleep(0.01)


@pytest.mark.parametrize("strategy", [*STRATEGIES, "byteps"])
def test_a_caught_exception_on_one_rank_ends_the_others_training(run_ranks, tmp_path, strategy):
    env = {"LIBDDP_HOST_RANKS": 1} if strategy == "byteps" else {}
    run_ranks(2, raising_on_one_rank, strategy, tmp_path, env=env, preload=PRELOAD)


WITHOUT_A_FRAMEWORK = """
import sys
import numpy as np
import libddp.trainer

class Failing(libddp.trainer.Operator):
    get_parameters = set_parameters = training_state = load_training_state = None

    def setup(self):
        self.train_loader = [np.ones(2)] * 5

    def train_step(self, batches):
        assert "torch" not in sys.modules
        if self.comm.rank == 1 and self.steps == 3:
            {}["the culprit"]
        self.comm.allreduce(np.ones(1))
        return [{"loss": 1.0}]

libddp.trainer.init()
Failing().fit(progress=False)
"""


def test_the_failed_ranks_traceback_comes_first_and_alone(ddp_command, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(WITHOUT_A_FRAMEWORK)
    command = [ddp_command, "run", "-n", "3", "--grace", "60", sys.executable, script]
    ended = subprocess.run(
        command, capture_output=True, text=True, timeout=120, start_new_session=True
    )
    lines = ended.stderr.splitlines()
    assert ended.returncode == 1
    assert "Rank 1 has failed" in lines[0] and "Traceback" in lines[1], ended.stderr
    assert ended.stderr.count("Traceback") == 1 and '{}["the culprit"]' in ended.stderr
    assert len(re.findall(r"AbortedError.*KeyError: 'the culprit'", ended.stderr)) == 2
    assert "rank 1 " in lines[-1], ended.stderr
