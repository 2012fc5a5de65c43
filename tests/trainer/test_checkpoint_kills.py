"""A job that is killed again and again ends with the bits of one that never was."""

import itertools
import os
import random
import signal
import sys

import numpy as np
import pytest
import torch
from torch import nn
from trainer_support import PRELOAD, make_data, make_model

import libddp
from libddp.trainer import Callback, Trainer, get_loader, init


class Augmented:
    def __init__(self):
        self.data = make_data(62)  # so the last step has no sample for rank 2

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        inputs, target = self.data[index]
        return inputs * random.uniform(0.9, 1.1) + torch.randn(7) / 10, target


class Killer(Callback):
    """Counts in calls and not in seconds, so that the machine's load moves no kill."""

    def __init__(self, victim, steps, calls=0, file_operations=0):
        self.victim, self.steps = victim, steps
        self.calls, self.file_operations = calls, file_operations
        self.pids = np.empty(3, np.int64)
        libddp.world().allgather(np.array([os.getpid()]), self.pids)

    def on_step(self, operator):
        self.steps -= 1
        if self.steps == 0 and operator.comm.rank == self.victim:
            if self.calls:
                sys.setprofile(self.count_call)
            else:
                sys.addaudithook(self.count_file_operation)

    def count_call(self, frame, event, argument):
        self.calls -= 1
        if self.calls == 0:
            self.kill_the_job()

    def count_file_operation(self, event, arguments):
        if event.startswith(("open", "os.")) and ".partial" in str(arguments[:1]):
            self.file_operations -= 1
            if self.file_operations == 0:
                self.kill_the_job()

    def kill_the_job(self):
        others = [pid for pid in self.pids.tolist() if pid != os.getpid()]
        for number, pid in itertools.product((signal.SIGSTOP, signal.SIGKILL), others):
            os.kill(pid, number)
        os.kill(os.getpid(), signal.SIGKILL)


class FirstStep(Callback):
    def on_start(self, operator):
        self.step = operator.steps


def train(strategy, folder, kill=None):
    init(seed=5)
    model, first = make_model(dropout=0.3), FirstStep()
    torch.manual_seed(libddp.world().rank)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    trainer = Trainer(
        model,
        nn.CrossEntropyLoss(),
        optimizer,
        scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8),
        callbacks=[first, Killer(**kill)] if kill else [first],
        strategy=strategy,
        clip_norm=0.05,
        output_dir=folder,
        checkpoint={"every_steps": 2, "keep": 1},
        progress=False,
    )
    with trainer:
        trainer.train(6, get_loader(Augmented(), 4, shuffle=True))
    return first.step, [p.detach().numpy().tobytes() for p in model.parameters()]


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "pairs_of_kills"), [("allreduce", 3), ("sharded", 1)])
def test_a_run_killed_at_random_resumes_to_the_same_bits(
    run_ranks, tmp_path, strategy, pairs_of_kills
):
    _, expected = run_ranks(3, train, strategy, None, preload=PRELOAD)[0]
    draw = random.Random(strategy).randint
    for _ in range(pairs_of_kills):
        anywhere = {"victim": draw(0, 2), "steps": draw(3, 4), "calls": draw(1, 4000)}
        in_a_save = {"victim": 0, "steps": draw(1, 2), "file_operations": draw(2, 20)}
        for kill in anywhere, in_a_save:
            run_ranks(3, train, strategy, tmp_path, kill, killed=range(3), preload=PRELOAD)
    assert list(tmp_path.glob("checkpoints/.partial-*"))
    for first_step, found in run_ranks(3, train, strategy, tmp_path, preload=PRELOAD):
        assert 0 < first_step < 36 and found == expected
    assert not list(tmp_path.glob("checkpoints/.partial-*"))
