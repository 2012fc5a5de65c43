"""broadcast_state."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch_support import assert_identical, batch, digest, loss, mlp, rank, start

import libddp
from libddp.torch import broadcast_state


class WithExtraState(nn.Identity):
    note = None

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


SCHEDULES = {
    "milestones": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [2, 5]),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20),
    "sequential": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer), lr_scheduler.LambdaLR(optimizer, lambda n: 1 / (n + 1))],
        [4],
    ),
}


def resuming(kind, root):
    start()
    model = mlp(nn.BatchNorm1d(8), WithExtraState())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01 * (rank() + 1))
    schedule = SCHEDULES[kind](optimizer)

    def train():
        for step in range(3):
            optimizer.zero_grad()
            loss(model, batch(step)).backward()
            optimizer.step()
            schedule.step()

    if rank() == root:
        train()
        model[2].note = {"seen": torch.arange(3)}
    before = digest(model, optimizer, schedule)
    broadcast_state(model, optimizer, schedule, root=root)
    after = digest(model, optimizer, schedule)
    assert (before == after) == (rank() == root)
    train()  # without sync_gradients, so only equal state gives equal results
    return after, digest(model, optimizer, schedule)


@pytest.mark.parametrize(("kind", "root"), [("milestones", 0), ("one cycle", 2), ("sequential", 0)])
def test_only_one_rank_has_loaded_a_checkpoint(run_ranks, kind, root):
    assert_identical(run_ranks(3, resuming, kind, root))


def sample_values():
    return {
        "epoch": 2**70,
        3: (None, True, "tensor", ["tensor", 0], b"\xff", {1}),
        ("best",): -math.inf,
        "text": '"\0é\n',
        "dtype": torch.bfloat16,
        "turned": torch.arange(6).view(2, 3).T,
        "large": torch.arange(100_000).view(100, -1).T,
    }


def values():
    state = {"stale": 1} if rank() else sample_values() | {"numpy": np.float32(0.5)}
    broadcast_state(state)
    assert digest(state) == digest(sample_values() | {"numpy": 0.5})
    return type(state[3]), state["turned"].stride()


def test_values_keep_their_types(run_ranks):
    assert run_ranks(2, values) == [(tuple, (1, 3))] * 2


def refusals():
    start()
    model = mlp()
    with pytest.raises(libddp.Error, match=r"dict\['hook'\] is a builtin_function"):
        broadcast_state({"hook": print})
    with pytest.raises(libddp.ArgumentError, match="A list has no state"):
        broadcast_state([model])
    with pytest.raises(libddp.ArgumentError, match="The root is 2"):
        broadcast_state(model, root=2)
    with pytest.raises(libddp.MismatchError, match=r"root 0, but rank 1 .* root 1"):
        broadcast_state(model, root=rank())
    with pytest.raises(libddp.MismatchError, match=r"\(Sequential, dict\)"):
        broadcast_state(model, *[{}] * rank())
    with pytest.raises(libddp.MismatchError, match="'weight' has shape"):
        broadcast_state(nn.Linear(1, 1 + rank()))
    broadcast_state(model)
    return digest(model)


def test_bad_input_is_an_error_on_all_ranks_and_harms_nothing(run_ranks):
    assert_identical(run_ranks(2, refusals))
