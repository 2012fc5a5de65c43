"""Each synchronous strategy follows one process, whatever the loop does."""

import contextlib
import copy

import pytest
import torch
from spreading import spread
from strategy_support import (
    SYNCHRONOUS,
    Pair,
    adam,
    adamw,
    amsgrad,
    follow_one_process,
    in_groups,
    run_each_way,
    sgd,
    uneven_model,
)
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_support import (
    Fail,
    assert_close,
    assert_identical,
    batch,
    digest,
    loss,
    merge,
    mlp,
    rank,
    shard,
    size,
    start,
)

import libddp.torch


def train_100_steps(enter):
    enter()
    start(torch.float32 if size() == 2 else torch.float64)
    digests = [
        follow_one_process(strategy, [sgd, adam, adamw][(size() + turn) % 3])
        for turn, strategy in enumerate(SYNCHRONOUS)
    ]
    return len({libddp.world().host(other) for other in range(size())}), digests


@pytest.mark.parametrize("hosts", ["aa", "aaa", "aaaa", "ab", "aab", "aabb"])
def test_100_steps_of_each_strategy_follow_one_process(run_ranks, hosts):
    with spread(hosts) as (enter, env):
        results = run_ranks(len(hosts), train_100_steps, enter, env=env, timeout=280)
    assert_identical(results)
    assert results[0][0] == len(set(hosts))


class Lion(torch.optim.Optimizer):
    """Not torch's: it makes its state at once, counts in its group, and assigns to `.data`."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "steps": 0})
        self.calls = 0
        for group in self.param_groups:
            self.state.update({p: {"mean": torch.zeros_like(p)} for p in group["params"]})

    def step(self):
        self.calls += 1
        for group in self.param_groups:
            group["steps"] += 1
            for p in group["params"]:
                mean = self.state[p]["mean"].lerp_(p.grad, 0.1)
                p.data = p.data - group["lr"] / (group["steps"] + self.calls) * mean.sign()


class Decaying(torch.optim.AdamW):
    def step(self):
        super().step()
        for group in self.param_groups:
            group["lr"] *= 0.9


def with_scalar():
    model = uneven_model()
    model.gain = nn.Parameter(torch.tensor(0.5))
    model.register_forward_hook(lambda module, _, output: output * module.gain)
    return model


def run_own_optimizers():
    start()
    digests = [follow_one_process("sharded_gradients", amsgrad, 30)]
    optim = torch.optim
    kinds = optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.Adamax, optim.NAdam, optim.RAdam
    for kind in *kinds, optim.Rprop, optim.ASGD, Lion, Decaying:
        print(kind)
        pair = Pair("sharded", lambda m, kind=kind: kind(in_groups(m), lr=0.01), with_scalar())
        pair.train(2)
        for optimizer in pair.optimizers:
            optimizer.load_state_dict(optimizer.state_dict())
        digests.append(pair.train(2))
    for options in {"maximize": True}, {"dampening": 0.3, "momentum": 0.5}, {"dampening": 0.3}:
        pair = Pair("sharded", lambda m, o=options: optim.SGD(m.parameters(), lr=0.01, **o))
        digests.append(pair.train())
    return digests


def test_any_element_wise_optimizer_runs_on_the_shards(run_ranks):
    assert_identical(run_ranks(2, run_own_optimizers))


def closures_and_hooks(strategy, optimizer):
    pair, seen = Pair(strategy, optimizer), []
    weight = pair.model[0].weight

    def clip(*_):
        if weight.grad is not None:
            libddp.torch.clip_grad_value_(pair.model.parameters(), 0.01)

    pair.optimizer.register_step_pre_hook(clip)
    pair.optimizer.register_step_post_hook(lambda *_: seen.append(weight.detach().clone()))
    for step in range(2):

        def closure(step=step):
            pair.backward(batch(step))
            return step + 7

        assert (pair.optimizer.step(closure=closure) if step else pair.optimizer.step(closure)) > 6
        pair.oracle_optimizer.step()
        assert_close(seen[-1], pair.oracle[0].weight.detach())
        pair.model.zero_grad(), pair.oracle.zero_grad()
    pair.backward(batch(2))
    nn.utils.clip_grad_value_(pair.oracle.parameters(), 0.01)
    pair.update()
    return pair.check()


def accumulation(strategy, optimizer):
    pair = Pair(strategy, optimizer)
    for step in range(3):
        parts = [batch(10 * step + part, 5 + 3 * part) for part in range(3)]
        for part in parts:
            with contextlib.nullcontext() if part is parts[-1] else pair.sync.no_sync():
                pair.sync.set_weight(len(shard(part)[0]))
                loss(pair.model, shard(part)).backward()
        loss(pair.oracle, merge(parts)).backward()
        pair.update(set_to_none=step == 0)
    return pair.check()


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied, self.rare = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6)
        self.last, self.never = nn.Linear(6, 3), nn.Linear(6, 3)
        self.tied.weight = self.first.weight
        self.empty = nn.Parameter(torch.empty(0))
        self.is_open = True

    def forward(self, inputs):
        hidden = self.tied(self.first(inputs).tanh()) + self.empty.sum()
        chosen = inputs[:, 0] > 1
        if self.is_open and chosen.any():
            hidden = hidden + chosen[:, None] * self.rare(inputs)
        return self.last(hidden)


def unused_and_tied(strategy, optimizer):
    pair = Pair(strategy, optimizer, Branches())
    for step in range(8):
        pair.model.is_open = pair.oracle.is_open = step % 3 != 2
        pair.backward(batch(step))
        assert "never.bias" in pair.sync.last_step.unused
        for model in pair.models if step == 1 else ():
            model.last.bias.grad = None
        pair.update(set_to_none=step < 4)  # a gradient of zero still moves a parameter
    return pair.check()


class Layouts(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 5, (2, 1)).to(memory_format=torch.channels_last)
        self.phase = nn.Parameter(torch.randn(5, 7, dtype=torch.complex128))
        self.table = nn.Parameter(torch.randn(2, 3))
        self.last = nn.Linear(7, 3)

    def forward(self, inputs):
        hidden = self.conv(inputs.view(-1, 3, 2, 1)).flatten(1)
        hidden = (hidden.to(self.phase.dtype) @ self.phase).abs()
        rows = nn.functional.embedding(
            (inputs[:, 0] > 0).long(), self.table, sparse=self.table.is_sparse_wanted
        )
        return checkpoint(self.last, hidden, use_reentrant=True) + rows


def layouts(strategy, optimizer):
    model = Layouts()
    pair = Pair(strategy, optimizer, model)
    model.table.is_sparse_wanted, pair.oracle.table.is_sparse_wanted = True, False
    return pair.train()


def sitting_out_and_dropping(strategy, optimizer):
    pair = Pair(strategy, optimizer, mlp(Fail()))
    pair.train(2)
    if rank() == 0:
        pair.sync.sit_out()
    else:
        loss(pair.model, shard(batch(5))).backward()
    loss(pair.oracle, merge([shard(batch(5), other) for other in range(1, size())])).backward()
    pair.update()

    pair.model[1].armed = rank() == 1
    warns = pytest.warns(libddp.torch.DroppedStepWarning)
    with pytest.raises(ZeroDivisionError) if rank() == 1 else warns:
        loss(pair.model, batch(6)).backward()
    pair.model[1].armed = False
    pair.update()
    return pair.train(2)


def running_out(strategy, optimizer):
    """The ranks that have joined still update their shards, by the others' schedule."""
    pair = Pair(strategy, optimizer)
    schedulers = [torch.optim.lr_scheduler.StepLR(found, 1, 0.8) for found in pair.optimizers]
    steps = [2, 5, 3][: size()]

    def finish(which, clip):
        clip(pair.models[which].parameters(), 0.1)
        pair.optimizers[which].step()
        pair.optimizers[which].zero_grad()
        schedulers[which].step()
        with torch.no_grad():
            pair.models[which][2].weight.clamp_(-0.1, 0.1)

    with pair.sync.join(pair.optimizer, schedulers[0]):
        for step in range(steps[rank()]):
            loss(pair.model, shard(batch(step))).backward()
            finish(0, libddp.torch.clip_grad_norm_)
            if step == 3:
                pair.optimizer.load_state_dict(pair.optimizer.state_dict())
    for step in range(max(steps)):
        shares = [shard(batch(step), other) for other in range(size()) if step < steps[other]]
        loss(pair.oracle, merge(shares)).backward()
        finish(1, nn.utils.clip_grad_norm_)
    pair.check()
    return pair.train(2)


def changing(strategy, optimizer):
    model = uneven_model()
    model[0].requires_grad_(False)
    pair = Pair(strategy, optimizer, model)
    pair.train(2)
    for frozen in 2, 4:  # each layer keeps its state while it is frozen
        for found in pair.models:
            found.requires_grad_(True)[frozen].requires_grad_(False)
        pair.train(2)
    torch.manual_seed(5)
    layer = nn.Linear(6, 6)
    for found, its_optimizer in zip(pair.models, pair.optimizers, strict=True):
        found.requires_grad_(True).insert(0, copy.deepcopy(layer))  # which renames all others
        its_optimizer.add_param_group({"params": found[0].parameters(), "lr": 0.02})
    pair.train(2)
    for found, its_optimizer in zip(pair.models, pair.optimizers, strict=True):
        found[0].bias = nn.Parameter(torch.ones(6))
        its_optimizer.add_param_group({"params": found[0].bias})
        nn.utils.vector_to_parameters(torch.linspace(-1, 1, 91), found[1].parameters())
    pair.train(2)
    for found in pair.models:
        nn.utils.vector_to_parameters(torch.linspace(1, -1, 91), found[1].parameters())
    return pair.train(2)


def two_models(strategy, optimizer):
    """One optimizer steps two models, and a parameter that belongs to neither."""
    model = with_scalar()
    model.gain.register_hook(torch.ones_like)  # equal on all ranks, as nothing averages it
    own = optimizer(model)
    for part in model[:2], model[2:]:
        libddp.torch.sync_gradients(part, strategy=strategy, optimizer=own)
    oracle = copy.deepcopy(model)
    oracle.gain.register_hook(torch.ones_like)
    expected = optimizer(oracle)
    for step in range(3):
        loss(model, shard(batch(step))).backward()
        loss(oracle, batch(step)).backward()
        norm = libddp.torch.clip_grad_norm_(model.parameters(), 0.5)
        assert_close(norm, nn.utils.clip_grad_norm_(oracle.parameters(), 0.5))
        for found in own, expected:
            found.step()
            found.zero_grad()
    assert_close(model.state_dict(), oracle.state_dict())
    assert_close(own.state_dict()["state"], expected.state_dict()["state"])
    return digest(model)


def test_the_loop_and_the_model_stay_as_they_are(run_ranks):
    checks = closures_and_hooks, accumulation, layouts, changing, two_models
    assert_identical(run_ranks(2, run_each_way, *checks))


def test_ranks_may_do_different_things(run_ranks):
    checks = unused_and_tied, sitting_out_and_dropping, running_out
    assert_identical(run_ranks(3, run_each_way, *checks))


def add_up_synchronised_passes():
    start()
    digests = []
    for strategy, optimizer in ("sharded", amsgrad), ("sharded_gradients", adamw):
        pair = Pair(strategy, optimizer, Branches())
        for step in range(3):
            for part in range(3):
                pair.model.is_open = pair.oracle.is_open = part < 2
                pair.backward(batch(3 * step + part))
            for limit in 0.5, 10:
                norm = libddp.torch.clip_grad_norm_(pair.model.parameters(), limit)
                assert_close(norm, nn.utils.clip_grad_norm_(pair.oracle.parameters(), limit))
            pair.update()
        pair.backward(batch(20))
        with pair.sync.no_sync():
            pair.backward(batch(21))
        pair.model.zero_grad(), pair.oracle.zero_grad()
        digests.append(pair.train(1))
    return digests


def test_shards_add_up_passes_outside_of_no_sync(run_ranks):
    assert_identical(run_ranks(2, add_up_synchronised_passes))


def train_a_large_layer():
    """Gradients of a megabyte and more take another way into their buckets."""
    start(torch.float32)
    for strategy in "allreduce", "sharded_gradients":
        model = nn.Sequential(nn.Linear(6, 601), nn.Linear(601, 599), nn.Linear(599, 3))
        Pair(strategy, sgd, model).train()


def test_large_gradients(run_ranks):
    run_ranks(2, train_a_large_layer)


def train_compiled():
    start()
    pair = Pair("sharded")
    pair.backward(batch(0))
    pair.update(set_to_none=False)  # so the compiler meets the placeholders
    compiled = torch.compile(pair.model, backend="eager")
    return pair.train(2, lambda model, data: loss(compiled if model is pair.model else model, data))


def test_a_compiled_model(run_ranks):
    run_ranks(1, train_compiled)
