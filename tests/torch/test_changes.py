"""Models that change while they train, and models that differ between ranks."""

import pytest
import torch
from torch import nn
from torch_support import (
    OUTPUTS,
    Twins,
    assert_close,
    assert_identical,
    batch,
    digest,
    gradients,
    loss,
    mlp,
    rank,
    shard,
    start,
)

import libddp
import libddp.torch


def freezing():
    start()
    model = mlp()
    model[0].requires_grad_(False)
    twins = Twins(model)
    for first, last in (False, True), (True, False), (True, True), (False, True):
        for each in twins:
            each[0].requires_grad_(first)
            each[2].requires_grad_(last)
        twins.train(2)
    return twins.check()


def test_layers_are_frozen_and_unfrozen(run_ranks):
    assert_identical(run_ranks(2, freezing))


def growing(how, only_new):
    start()
    twins = Twins(mlp())
    twins.train(2)
    for model, optimizer in zip(twins, [twins.optimizer, twins.oracle_optimizer], strict=True):
        model.requires_grad_(not only_new)
        torch.manual_seed(7)
        layer = nn.Linear(OUTPUTS, OUTPUTS)
        if how == "append":
            model.append(layer)
        elif how == "insert":
            model.insert(3, layer)
        else:
            layer = model[2]
            layer.weight = nn.Parameter(torch.randn(OUTPUTS, 8))
            layer.bias = nn.Parameter(torch.randn(OUTPUTS))
        optimizer.add_param_group({"params": list(layer.parameters())})
    if how == "insert" and only_new:  # seen only when the optimizer steps
        loss(twins.model, shard(batch(5))).backward()
        loss(twins.oracle, batch(5)).backward()
        for optimizer in twins.optimizer, twins.oracle_optimizer:
            optimizer.step()
            optimizer.zero_grad()
    return twins.train(3)


@pytest.mark.parametrize("only_new", [False, True])
@pytest.mark.parametrize("how", ["append", "insert", "replace"])
def test_new_parameters_are_reduced_from_that_step_on(run_ranks, how, only_new):
    assert_identical(run_ranks(2, growing, how, only_new))


def differently_seeded_layer():
    start()
    model = mlp()
    libddp.torch.sync_gradients(model)
    model.append(nn.Linear(OUTPUTS, OUTPUTS))
    model.insert(1, libddp.torch.SyncBatchNorm(8))
    loss(model, shard(batch(0))).backward()
    return digest(model, gradients(model))


def test_a_new_layer_gets_the_same_values_on_all_ranks(run_ranks):
    assert_identical(run_ranks(2, differently_seeded_layer))


def widening():
    start(torch.float32)
    twins = Twins(mlp(), lambda model: torch.optim.SGD(model.parameters(), lr=0.1))
    twins.train(2, set_to_none=False)
    twins.oracle.load_state_dict(twins.model.state_dict())
    for model in twins:
        model.double()
    torch.set_default_dtype(torch.float64)
    return twins.train(2, set_to_none=False)


def test_a_change_of_dtype(run_ranks):
    assert_identical(run_ranks(2, widening))


def unfreezing_while_sitting_out():
    start()
    model = mlp()
    model[0].requires_grad_(False)
    twins = Twins(model)
    twins.train(2)
    for each in twins:
        each.requires_grad_(True)
    if rank() == 0:
        twins.sync.sit_out()
    else:
        loss(model, batch(0)).backward()
    loss(twins.oracle, batch(0)).backward()
    twins.update()
    return twins.train(2)


def test_a_rank_that_sits_out_follows_a_change(run_ranks):
    assert_identical(run_ranks(2, unfreezing_while_sitting_out))


CHANGES = {
    "shape": (
        lambda model: setattr(model[0], "extra", nn.Parameter(torch.ones(2 + rank()))),
        r"'0.extra' has shape \[2\] on rank 0 but has shape \[3\] on rank 1",
    ),
    "missing": (
        lambda model: rank() and model.append(nn.Linear(OUTPUTS, OUTPUTS)),
        "rank 1 has '3.weight' and rank 0 does not",
    ),
    "frozen": (
        lambda model: model[2].bias.requires_grad_(rank() == 0),
        "'2.bias' is trainable on rank 0 but is frozen on rank 1",
    ),
    "dtype": (
        lambda model: model.register_buffer("scale", torch.ones(1).to([float, int][rank()])),
        "'scale' is float64 on rank 0 but is int64 on rank 1",
    ),
    "strides": (
        lambda model: rank() and setattr(model[2], "weight", nn.Parameter(torch.ones(8, 3).T)),
        r"'2.weight' has strides \[8, 1\] on rank 0 but has strides \[1, 3\] on rank 1",
    ),
}


def differing(kind, later):
    start()
    change, message = CHANGES[kind]
    model = mlp()
    if later:
        Twins(model).train(2)
    change(model)
    with pytest.raises(libddp.MismatchError, match=message):
        loss(model, batch(0)).backward() if later else libddp.torch.sync_gradients(model)
    assert_close(gradients(model), dict.fromkeys(gradients(model)))
    return Twins(mlp()).train()


@pytest.mark.parametrize("later", [False, True])
@pytest.mark.parametrize("kind", CHANGES)
def test_differing_models_name_the_tensor_on_every_rank(run_ranks, kind, later):
    assert_identical(run_ranks(2, differing, kind, later))
