"""What a strategy cannot do raises, with the remedy, and does not pass in silence."""

import copy
import pickle
from collections import defaultdict

import pytest
import torch
from strategy_support import SPREAD, Pair, adamw, amsgrad, sgd, uneven_model
from torch import nn
from torch_support import batch, loss, rank, start

import libddp
import libddp.torch
from libddp import ArgumentError, StateError, UnsupportedError


class Lars(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad *= parameter.detach().norm() / parameter.grad.norm()
        super().step()


class Wrapper(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.inner = torch.optim.SGD(self.param_groups)


def refuse_set_ups():
    start()
    model = nn.Sequential(nn.Linear(6, 5, bias=False), nn.Linear(5, 3, bias=False))
    plain = torch.optim.SGD(model.parameters())

    def refused(error, match, model=model, **options):
        with pytest.raises(error, match=match):
            libddp.torch.sync_gradients(
                model, **{"strategy": "sharded", "optimizer": plain} | options
            )

    refused(ArgumentError, "must be one of 'allreduce', 'sharded'", strategy="zero")
    refused(ArgumentError, "optimizer is None", optimizer=None)
    refused(ArgumentError, "call sync_gradients on the part", optimizer=[plain, plain])
    refused(ArgumentError, "none of the model's", optimizer=adamw(uneven_model()))
    refused(ArgumentError, "always synchronous", staleness=1)
    refused(ArgumentError, "staleness is -1", strategy="parameter_server", staleness=-1)
    refused(ArgumentError, "reduce excludes", strategy="byteps", reduce=print)
    optim = torch.optim
    for kind in optim.LBFGS, optim.Muon, optim.Adafactor, optim.SparseAdam, Lars:
        refused(UnsupportedError, "needs whole tensors", optimizer=kind(model.parameters()))
    refused(UnsupportedError, "wraps another", optimizer=Wrapper(model.parameters()))
    for found in optim.RMSprop(model.parameters()), optim.Adam(model.parameters(), amsgrad=True):
        refused(UnsupportedError, "server cannot run", strategy="parameter_server", optimizer=found)
    normed = nn.Sequential(libddp.torch.SyncBatchNorm(3))
    unbounded = {"strategy": "parameter_server", "staleness": None}
    refused(UnsupportedError, "plain BatchNorm", normed, optimizer=sgd(normed), **unbounded)
    table = nn.Embedding(4, 2, sparse=True)
    refused(UnsupportedError, "sparse=False", table, optimizer=optim.SGD(table.parameters()))
    twice = nn.ParameterList([torch.ones(3), torch.ones(3)])
    twice[1].data = twice[0].data
    refused(UnsupportedError, "shares its memory", twice, optimizer=optim.SGD(twice))
    with pytest.raises(libddp.MismatchError if rank() else UnsupportedError, match="LBFGS"):
        found = plain if rank() else optim.LBFGS(model.parameters())
        libddp.torch.sync_gradients(model, strategy="sharded", optimizer=found)

    libddp.torch.sync_gradients(model, strategy="sharded", optimizer=plain)  # nothing was harmed
    before = model[0].weight.clone()
    loss(model, batch(rank())).backward()
    plain.step()
    assert not torch.equal(model[0].weight, before)


def test_impossible_set_ups_are_refused(run_ranks):
    run_ranks(2, refuse_set_ups)


def misuse(strategy):
    start()
    pair = Pair(strategy)
    model, optimizer, weight = pair.model, pair.optimizer, pair.model[0].weight
    pair.train(1)
    pair.backward(batch(1))
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    for needs_gradients in (
        lambda: nn.utils.clip_grad_norm_(model.parameters(), 1),
        lambda: nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True),
        lambda: nn.utils.clip_grad_value_(model.parameters(), 1),
        lambda: scaler.step(optimizer),
        lambda: weight.grad.data.norm(),
        lambda: weight.grad.add_(weight.detach()),
        lambda: torch.optim.SGD(model.parameters()).step(),
        lambda: torch.optim.AdamW(model.parameters(), fused=True).step(),
    ):
        with pytest.raises(StateError, match=r"'0\.weight' is spread.*libddp\.torch's clip"):
            needs_gradients()
    assert "spread" in repr(weight.grad)
    with pytest.raises(UnsupportedError, match=r"'2\.weight' was left out"):
        libddp.torch.clip_grad_norm_([p for p in model.parameters() if p.numel() != 37 * 13], 1)
    with pytest.raises(UnsupportedError, match="1-norm"):
        libddp.torch.clip_grad_norm_(model.parameters(), 1, 1)
    with pytest.raises(StateError, match="through its scale"):
        libddp.torch.GradScaler().step(optimizer)
    for needs_state in (
        lambda: copy.deepcopy(optimizer),
        lambda: pickle.dumps(optimizer),
        lambda: optimizer.state[weight],
        optimizer.state.clear,
    ):
        with pytest.raises(StateError, match=r"state is spread.*state_dict\(\)"):
            needs_state()
    for found in pair.optimizers:
        found.step()

    def refused_step(match):
        with pytest.raises(StateError, match=match):
            optimizer.step()

    refused_step("has been applied")
    loss(model, batch(2)).backward()
    refused_step(r"Call zero_grad\(\) between steps")
    model.zero_grad(set_to_none=False)
    refused_step("has been zeroed")
    with pair.sync.no_sync():
        loss(model, batch(2)).backward()
    refused_step("outside of no_sync")
    model.zero_grad(), pair.oracle.zero_grad()
    if strategy == "parameter_server":
        loss(model, batch(2)).backward()
        with torch.no_grad():
            weight.mul_(1)
        refused_step(r"changed between backward\(\) and step\(\)")
        loss(model, batch(2)).backward()
        refused_step("accumulate under no_sync")
        model.zero_grad()

    good = optimizer.state_dict()
    for damage, match in ({"exp_avg": torch.ones(5)}, "shape"), (None, "not what AdamW keeps"):
        state = good["state"][0] | damage if damage else {"momentum_buffer": weight.detach()}
        with pytest.raises(ArgumentError, match=match):
            optimizer.load_state_dict(good | {"state": good["state"] | {0: state}})
    pair.train(2)
    optimizer.state = defaultdict(dict)
    refused_step("cannot be replaced")
    optimizer.load_state_dict(pair.oracle_optimizer.state_dict())
    pair.train(1)


def misuse_each():
    for strategy in SPREAD:
        misuse(strategy)


def test_what_needs_the_whole_raises_and_loses_nothing(run_ranks):
    run_ranks(2, misuse_each)


def saves_alone(pair):
    if rank() == 0:
        pair.optimizer.state_dict()
    pair.backward(batch(0))


def has_its_own_rate(pair):
    pair.optimizer.param_groups[0]["lr"] *= 1 + rank()
    pair.train(1)


def changes_while_joined(pair):
    with pair.sync.join():
        for _ in range(rank()):
            pair.model[0].requires_grad_(False)
            loss(pair.model, batch(0)).backward()


def disagree():
    start()
    for act, optimizer, match in (
        (saves_alone, sgd, r"Rank 0 is in optimizer.state_dict\(\) while rank 1 is in a step"),
        (has_its_own_rate, sgd, "the learning rate included"),
        (has_its_own_rate, amsgrad, "the learning rate included"),
        (changes_while_joined, sgd, r"outside of join\(\)"),
    ):
        pair = Pair("sharded", optimizer, comm=libddp.world().split(0))
        pair.train(1)
        with pytest.raises(libddp.Error, match=match):
            act(pair)


def test_ranks_that_disagree_are_told_how(run_ranks):
    run_ranks(2, disagree)
