"""Ranks that sit out, fail or run out of data."""

import contextlib
import time
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_support import (
    FEATURES,
    OUTPUTS,
    Fail,
    Twins,
    assert_close,
    assert_identical,
    batch,
    digest,
    gradients,
    loss,
    merge,
    mlp,
    rank,
    shard,
    size,
    split,
    start,
)

import libddp
import libddp.torch
from libddp.torch import DroppedStepWarning, SyncBatchNorm


def nan_loss(bad_rank, normalised):
    start()
    twins = Twins(mlp(SyncBatchNorm(8)) if normalised else mlp())
    for step in range(5):
        inputs, targets = shard(batch(step))
        if (step, rank()) == (3, bad_rank):
            inputs[0, 0] = torch.nan
        value = loss(twins.model, (inputs, targets))
        if value.isnan():
            twins.sync.sit_out()
        else:
            value.backward()
        good = [owner for owner in range(size()) if (step, owner) != (3, bad_rank)]
        loss(twins.oracle, merge([shard(batch(step), owner) for owner in good])).backward()
        assert twins.sync.last_step.total_weight == len(good)
        twins.update()
    return twins.check()


@pytest.mark.parametrize("normalised", [False, True])
@pytest.mark.parametrize("bad_rank", [0, 1])
def test_a_rank_with_a_nan_loss_sits_out(run_ranks, bad_rank, normalised):
    assert_identical(run_ranks(3, nan_loss, bad_rank, normalised))


def all_sit_out():
    start()
    twins = Twins(mlp())
    twins.train(2, set_to_none=False)
    twins.sync.sit_out()
    assert twins.sync.last_step.total_weight == 0
    twins.oracle.zero_grad()
    twins.update()
    return twins.train(2)


def test_all_ranks_sit_out(run_ranks):
    assert_identical(run_ranks(2, all_sit_out))


class Segment(nn.Sequential):
    def forward(self, inputs):
        return checkpoint(super().forward, inputs, use_reentrant=True)


FAILING_MODELS = {
    "plain": lambda fail: mlp(fail),
    "normalised": lambda fail: mlp(SyncBatchNorm(8), fail),
    "in a segment": lambda fail: mlp().append(Segment(fail, nn.Linear(OUTPUTS, OUTPUTS))),
    "after a segment": lambda fail: mlp(fail).append(Segment(nn.Linear(OUTPUTS, OUTPUTS))),
}


def raising(kind, bad_step):
    start()
    fail = Fail()
    twins = Twins(FAILING_MODELS[kind](fail), bucket_bytes=64)
    twins.train(bad_step, set_to_none=False)
    before = digest(list(twins.model.parameters()), twins.optimizer)
    fail.armed = rank() == 1
    value = loss(twins.model, shard(batch(9)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with pytest.raises(ZeroDivisionError) if fail.armed else contextlib.nullcontext():
            value.backward()
    assert [w.category for w in caught] == ([] if fail.armed else [DroppedStepWarning])
    assert all("rank 1" in str(w.message) for w in caught)
    libddp.world().barrier()  # the step is over already, although the graph is still alive
    assert twins.sync.last_step.dropped
    assert all(gradient is None for gradient in gradients(twins.model).values())
    twins.optimizer.step()
    assert digest(list(twins.model.parameters()), twins.optimizer) == before

    fail.armed = False
    loss(twins.oracle, batch(9))  # for its running statistics
    result = twins.train(2)
    assert not twins.sync.last_step.dropped
    return result


@pytest.mark.parametrize("bad_step", [0, 2])
@pytest.mark.parametrize("kind", FAILING_MODELS)
def test_a_backward_that_raises_drops_the_step_everywhere(run_ranks, kind, bad_step):
    assert_identical(run_ranks(3, raising, kind, bad_step))


class SecondBackwardRaises(torch.autograd.Function):
    """Raises after a nested pass, while only this node holds the adapter's callback."""

    @staticmethod
    def forward(ctx, inputs, model):
        ctx.model = model
        return inputs.clone()

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            loss(ctx.model, batch(0)).backward()
        raise ZeroDivisionError


def raising_unnoticed():
    start()
    twins = Twins(mlp())
    twins.train(2)
    if rank() == 1:
        kept = SecondBackwardRaises.apply(torch.ones((), requires_grad=True), twins.model)
        with pytest.raises(ZeroDivisionError):
            kept.backward()
        twins.model.zero_grad()
    else:
        with pytest.warns(DroppedStepWarning):
            loss(twins.model, batch(0)).backward()
    with pytest.warns(DroppedStepWarning):  # its first gradient met the remains of the last pass
        loss(twins.model, batch(1)).backward()
    twins.update()
    assert twins.sync.last_step.number == 4
    return twins.train(2)


def test_a_failure_that_the_graph_hides_is_found_by_the_next_pass(run_ranks):
    assert_identical(run_ranks(2, raising_unnoticed))


def dropping(where):
    start()
    middle, last = Fail(), Fail()
    twins = Twins(mlp(middle).append(last))
    for step in range(4):
        bad = (step, rank()) == (2, 1)
        try:
            with twins.sync.no_sync():
                middle.armed = bad and where == "accumulation"
                loss(twins.model, shard(batch(step))).backward()
            middle.armed, last.armed = bad and where == "middle", bad and where == "output"
            if bad and where == "forward":
                raise ZeroDivisionError
            loss(twins.model, shard(batch(step))).backward()
        except ZeroDivisionError:
            twins.sync.drop_step()
        last.armed = False
        assert (twins.sync.last_step.number, twins.sync.last_step.dropped) == (step + 1, step == 2)
        if step != 2:
            (2 * loss(twins.oracle, batch(step))).backward()
        twins.update()
    return twins.check()


@pytest.mark.parametrize("where", ["forward", "output", "middle", "accumulation"])
def test_drop_step_drops_one_step_wherever_the_error_was(run_ranks, where):
    assert_identical(run_ranks(2, dropping, where))


def raising_while_accumulating():
    start()
    fail = Fail()
    twins = Twins(mlp(fail))
    fail.armed = rank() == 0
    with contextlib.suppress(ZeroDivisionError), twins.sync.no_sync():
        loss(twins.model, batch(0)).backward()
    fail.armed = False
    with pytest.warns(DroppedStepWarning, match="rank 0"):
        loss(twins.model, batch(1)).backward()
    twins.update()
    return twins.train(2)


def test_half_a_micro_batch_never_counts(run_ranks):
    assert_identical(run_ranks(2, raising_while_accumulating))


def streaming():
    start()
    twins = Twins(mlp())
    data = batch(0, samples=5)
    for _ in range(2):
        with twins.sync.join(twins.optimizer):
            for own in split([t[rank() :: 2] for t in data], 2):
                twins.optimizer.zero_grad()
                twins.sync.set_weight(len(own[0]))
                loss(twins.model, own).backward()
                twins.optimizer.step()
        for whole in split(data, 4):
            twins.oracle_optimizer.zero_grad()
            loss(twins.oracle, whole).backward()
            twins.oracle_optimizer.step()
    return twins.check()


def test_5_streamed_samples_on_2_ranks(run_ranks):
    assert_identical(run_ranks(2, streaming))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(30, FEATURES, sparse=True)
        self.norm = SyncBatchNorm(FEATURES)

    def forward(self, inputs):
        return self.norm(self.table((inputs[:, 0].abs() * 10).long().clamp(max=29)) + inputs)


def idle_with_everything(how, lengths):
    """Two models, with sparse gradients and SyncBatchNorm, whose ranks stop one after another."""
    start()
    first = Twins(Encoder(), lambda m: torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.5))
    second = Twins(mlp(SyncBatchNorm(8)))
    optimizers = [first.optimizer, second.optimizer]
    oracle_optimizers = [first.oracle_optimizer, second.oracle_optimizer]
    schedule, oracle_schedule = (
        torch.optim.lr_scheduler.ExponentialLR(both[1], 0.8)
        for both in (optimizers, oracle_optimizers)
    )

    def update(optimizers, schedule):
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        schedule.step()

    with contextlib.ExitStack() as stack:
        if how == "join":
            stack.enter_context(first.sync.join(*optimizers, schedule))
        elif how == "two joins":
            stack.enter_context(first.sync.join(first.optimizer))
            stack.enter_context(second.sync.join(second.optimizer, schedule))
        for step in range(max(lengths) if how == "sit out" else lengths[rank()]):
            if step < lengths[rank()]:
                loss(nn.Sequential(first.model, second.model), shard(batch(step))).backward()
            else:
                second.sync.sit_out()
            update(optimizers, schedule)
    for step in range(max(lengths)):
        data = merge([shard(batch(step), owner) for owner in range(3) if step < lengths[owner]])
        loss(nn.Sequential(first.oracle, second.oracle), data).backward()
        update(oracle_optimizers, oracle_schedule)
    return first.check(), second.train(2), digest(schedule)


@pytest.mark.parametrize("lengths", [(0, 4, 2), (3, 1, 3)])
@pytest.mark.parametrize("how", ["join", "two joins", "sit out"])
def test_idle_ranks_follow_every_kind_of_collective(run_ranks, how, lengths):
    assert_identical(run_ranks(3, idle_with_everything, how, lengths))


def joining_in_mid_accumulation():
    start()
    twins = Twins(mlp())
    parts = split(batch(0, 9), [2, 3, 4])
    with twins.sync.join(twins.optimizer):
        with twins.sync.no_sync():
            twins.sync.set_weight(len(parts[rank()][0]))
            loss(twins.model, parts[rank()]).backward()
        if rank() == 1:
            twins.sync.set_weight(4)
            loss(twins.model, parts[2]).backward()
            twins.optimizer.step()
    loss(twins.oracle, batch(0, 9)).backward()
    twins.oracle_optimizer.step()
    return twins.check()


def test_a_joined_rank_adds_what_it_had_accumulated(run_ranks):
    assert_identical(run_ranks(2, joining_in_mid_accumulation))


def changing_while_joined():
    start()
    model = mlp()
    model[0].requires_grad_(False)
    twins = Twins(model, lambda m: torch.optim.Adam(m[2].parameters()))

    def train(model, optimizer, steps):
        for step in range(steps):
            if step == 2:
                model.requires_grad_(True)
                optimizer.add_param_group({"params": list(model[0].parameters()), "lr": 0.02})
            loss(model, batch(step)).backward()
            optimizer.step()
            optimizer.zero_grad()

    with twins.sync.join(twins.optimizer):
        train(model, twins.optimizer, [1, 4][rank()])
    train(twins.oracle, twins.oracle_optimizer, 4)
    assert_close(
        twins.optimizer.state_dict()["state"], twins.oracle_optimizer.state_dict()["state"]
    )
    return twins.train(2)


def test_a_joined_rank_follows_an_unfrozen_backbone(run_ranks):
    assert_identical(run_ranks(2, changing_while_joined))


def join_cannot_catch_up(mistake):
    start()
    twins = Twins(mlp())
    message = {"optimizer": r"SGD. Pass it to join\(\)", "layer": "rank 1 has '3.weight'"}[mistake]
    passed = [] if mistake == "optimizer" else [twins.optimizer]
    with pytest.raises(libddp.Error, match=message), twins.sync.join(*passed):
        if rank() == 1:
            if mistake == "layer":
                twins.model.append(nn.Linear(OUTPUTS, OUTPUTS))
            loss(twins.model, batch(0)).backward()
            twins.optimizer.step()
    return True


@pytest.mark.parametrize("mistake", ["optimizer", "layer"])
def test_a_join_that_would_leave_ranks_unequal_is_an_error(run_ranks, mistake):
    assert_identical(run_ranks(2, join_cannot_catch_up, mistake))


def leaving(early):
    start()
    twins = Twins(mlp(SyncBatchNorm(8)))
    twins.train(2)
    if rank() == 0 and early:
        with pytest.raises(libddp.PeerLostError, match="rank 1"):
            twins.train(1)
        return True
    if rank() == 0:
        time.sleep(0.5)
        twins.model.eval()(batch(0)[0])
    return True if early else twins.check()


@pytest.mark.parametrize("early", [False, True])
def test_a_rank_that_exits_is_an_error_only_if_it_is_still_needed(run_ranks, early):
    assert_identical(run_ranks(2, leaving, early))
