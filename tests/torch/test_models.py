"""Kinds of parameter, and the ways in which autograd can be used."""

import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_support import (
    FEATURES,
    OUTPUTS,
    Twins,
    assert_close,
    assert_identical,
    batch,
    digest,
    gradients,
    loss,
    mlp,
    operations,
    plain_copy,
    rank,
    shard,
    size,
    start,
)

import libddp
import libddp.torch


def odd_parameters():
    start()
    model = mlp(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    model[3].weight = model[1].weight
    model[0].bias.requires_grad_(False)
    model[0].weight = nn.Parameter(torch.randn(FEATURES, 8).T)
    model[1].bias = nn.Parameter(torch.randn(16)[::2])
    model.spare = nn.Parameter(torch.randn(4))
    model.empty = nn.Parameter(torch.randn(0, 2))
    model.scalar = nn.Parameter(torch.randn(()))
    model.phase = nn.Parameter(torch.randn(2, dtype=torch.complex128))
    model.counts = nn.Parameter(torch.randint(99, (3,)), requires_grad=False)
    twins = Twins(model, bucket_bytes=64)
    result = twins.train(
        loss=lambda m, data: (
            loss(m, data) * (m.scalar.cos() + 2 + m.phase.abs().sum().sin()) + m.empty.sum()
        )
    )
    assert twins.sync.last_step.unused == ("spare",)
    return result


def test_tied_frozen_unused_strided_empty_and_complex_parameters(run_ranks):
    assert_identical(run_ranks(2, odd_parameters))


def mixed_dtypes():
    start(torch.float32)
    dtypes = [torch.float32, torch.bfloat16, torch.float64, torch.float16, torch.bfloat16]
    model = nn.ParameterList(torch.randn(5).to(dtype) for dtype in dtypes)
    model[4].grad_dtype = torch.float32
    libddp.torch.sync_gradients(model)
    for step in range(3):
        model.zero_grad()
        sum((p * (step + rank())).sum() for p in model).backward()
        for parameter in model:
            assert_close(parameter.grad, torch.full((5,), step + 0.5, dtype=parameter.grad_dtype))
    return digest(model)


def test_mixed_dtypes(run_ranks):
    assert_identical(run_ranks(2, mixed_dtypes))


def channels_last():
    start()
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Conv2d(4, OUTPUTS, 2), nn.Flatten())
    twins = Twins(model.to(memory_format=torch.channels_last))
    for step in range(3):
        twins.step(batch(step, shape=(2, 4, 4)), set_to_none=step == 0)
    assert model[0].weight.grad.stride() == model[0].weight.stride() == (18, 1, 6, 2)
    return twins.check()


def test_channels_last(run_ranks):
    assert_identical(run_ranks(2, channels_last))


class Lookup(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.table = nn.Embedding(40, OUTPUTS, sparse=kind != "functional")

    def forward(self, inputs):
        rows = (inputs.abs() * 10).long().clamp(max=39)
        found = nn.functional.embedding(rows, self.table.weight, sparse=True).sum(1)
        return found + self.table.weight.mean() if self.kind == "also dense" else found


def sparse(kind, set_to_none):
    start()
    optimizer = torch.optim.Adam if kind == "also dense" else torch.optim.SparseAdam
    twins = Twins(Lookup(kind), lambda model: optimizer(model.parameters(), lr=0.1))
    for step, samples in enumerate([7, 2, 12, 5]):
        own = shard(batch(step, samples))
        twins.sync.set_weight(len(own[0]))
        loss(twins.model, own).backward()
        loss(twins.oracle, batch(step, samples)).backward()
        if kind != "also dense":
            twins.oracle.table.weight.grad = twins.oracle.table.weight.grad.coalesce()
        twins.update(set_to_none)
    return twins.check()


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("kind", ["module", "functional", "also dense"])
def test_sparse_gradients(run_ranks, kind, set_to_none):
    assert_identical(run_ranks(3, sparse, kind, set_to_none))


def sparse_on_one_rank(declared):
    start()
    twins = Twins(Lookup(declared))
    for step in range(2):
        for model in twins:
            owners = [rank()] if model is twins.model else [0, 1]
            total = 0
            for owner in owners:
                model.kind = ["module", "also dense"][owner]
                total += loss(model, shard(batch(step), owner)) / len(owners)
            total.backward()
        twins.update()
    return twins.check()


@pytest.mark.parametrize("declared", ["module", "functional"])
def test_a_gradient_that_is_sparse_on_one_rank_only(run_ranks, declared):
    assert_identical(run_ranks(2, sparse_on_one_rank, declared))


class Repeated(nn.Module):
    """Runs one layer in several checkpoint segments. The first gradient arrives inside one."""

    def __init__(self, reentrant):
        super().__init__()
        self.first = nn.Linear(FEATURES, OUTPUTS)
        self.shared = nn.Linear(OUTPUTS, OUTPUTS)
        self.reentrant = reentrant
        self.segments = 2

    def segment(self, hidden):
        return checkpoint(self.shared, hidden.tanh(), use_reentrant=self.reentrant)

    def forward(self, inputs):
        hidden = self.first(inputs)
        for _ in range(self.segments - 1):
            hidden = self.segment(hidden)
        return checkpoint(self.segment, hidden, use_reentrant=self.reentrant)


def checkpointed(reentrant):
    start()
    twins = Twins(Repeated(reentrant), bucket_bytes=64)
    result = twins.train()
    assert twins.sync.last_step.number == 4
    return result


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_layer_in_two_checkpoint_segments_is_reduced_once(run_ranks, reentrant):
    assert_identical(run_ranks(2, checkpointed, reentrant))


def more_segments(overlap):
    start()
    twins = Twins(Repeated(reentrant=True), overlap=overlap, bucket_bytes=64)
    twins.train(2)
    for model in twins:
        model.segments = 3
    if overlap:
        with pytest.raises(libddp.StateError, match=r"'shared\..*overlap=False"):
            loss(twins.model, batch(0)).backward()
        assert twins.sync.last_step.dropped
        twins.sync.remove()
        twins.sync = libddp.torch.sync_gradients(twins.model, overlap=False)
    return twins.train(2)


@pytest.mark.parametrize("overlap", [True, False])
def test_a_late_gradient_is_an_error_whose_remedy_works(run_ranks, overlap):
    assert_identical(run_ranks(2, more_segments, overlap))


def overlapping():
    start()
    twins = Twins(mlp(), bucket_bytes=64)
    twins.train(3)
    loss(twins.oracle, batch(0)).backward()
    expected = twins.oracle[2].weight.grad

    def await_last_layer(_):
        deadline = time.monotonic() + 30
        while not torch.allclose(twins.model[2].weight.grad, expected):
            assert time.monotonic() < deadline
            time.sleep(0.001)

    inputs, targets = shard(batch(0))
    hidden = twins.model[0](inputs)
    hidden.register_hook(await_last_layer)
    loss(twins.model[1:], (hidden, targets)).backward()
    twins.update()
    return twins.check()


def test_buckets_are_reduced_while_backward_still_runs(run_ranks):
    assert_identical(run_ranks(2, overlapping))


class Branch(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(FEATURES, 8)
        self.optional = nn.Linear(8, 8)
        self.last = nn.Linear(8, OUTPUTS)

    def forward(self, inputs, skip, hook=None):
        hidden = self.first(inputs)
        if hook:
            hidden.register_hook(hook)
        return self.last(hidden if skip else self.optional(hidden))


def branching():
    start()
    twins = Twins(Branch(), bucket_bytes=64)
    counted = torch.ones(1)
    for step, skipping in enumerate([(), (1,), (0,), (0, 1), (), (1,)]):

        def branch_loss(model, owner, hook=None, step=step, skipping=skipping):
            return loss(lambda x: model(x, owner in skipping, hook), shard(batch(step), owner))

        branch_loss(twins.model, rank(), lambda _: libddp.world().allreduce(counted)).backward()
        (sum(branch_loss(twins.oracle, owner) for owner in range(size())) / size()).backward()
        twins.update()
    assert counted == 2**6
    return twins.check()


def test_a_rank_skips_a_layer_with_a_collective_in_mid_backward(run_ranks):
    assert_identical(run_ranks(2, branching))


def two_models():
    start()
    first, second = Twins(mlp()), Twins(nn.Linear(FEATURES, OUTPUTS))
    for step in range(4):
        # The ranks' graphs differ in order, and in step 2 rank 1 leaves the second model out.
        def total(models, owner, step=step):
            used = models[:1] if (step, owner) == (2, 1) else models[:: -1 if owner else 1]
            return sum(loss(model, shard(batch(step), owner)) for model in used)

        total([first.model, second.model], rank()).backward()
        (sum(total([first.oracle, second.oracle], owner) for owner in (0, 1)) / 2).backward()
        first.update()
        second.update()
    return first.check(), second.train()


def test_two_models_in_one_backward(run_ranks):
    assert_identical(run_ranks(2, two_models))


def gradient_penalty():
    start()

    def penalised(model, data):
        inputs = data[0].clone().requires_grad_()
        before = operations()
        slope, *_ = torch.autograd.grad(
            model(inputs).sum(), [inputs, *model.parameters()], create_graph=True
        )
        assert operations() == before
        return loss(model, data) + slope.square().mean()

    twins = Twins(mlp())
    if rank() == 0:
        penalised(twins.model, batch(0))
    return twins.train(loss=penalised)


def test_autograd_grad_does_not_communicate(run_ranks):
    assert_identical(run_ranks(2, gradient_penalty))


def meddling():
    start()
    twins = Twins(mlp())
    for step in range(4):
        loss(twins.model, shard(batch(step))).backward(create_graph=step == 3)
        loss(twins.oracle, batch(step)).backward()
        for model in twins:
            model[0].weight.grad.data = model[0].weight.grad.data.clamp(-0.01, 0.01)
            model[2].weight.grad.share_memory_()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        twins.update(set_to_none=step % 2 == 0)
    return twins.check()


def test_gradients_may_be_edited_and_moved_between_steps(run_ranks):
    assert_identical(run_ranks(2, meddling))


def compiled(backend, whole_step):
    start(torch.float32)
    model = mlp(libddp.torch.SyncBatchNorm(8)) if whole_step else mlp()
    sync = libddp.torch.sync_gradients(model)
    oracle = plain_copy(model)
    if whole_step:
        run = torch.compile(lambda data: loss(model, data).backward(), backend=backend)
    else:
        fast = torch.compile(model, backend=backend, fullgraph=True)

        def run(data):
            loss(fast, data).backward()

    for step in range(3):
        run(shard(batch(step)))
        loss(oracle, batch(step)).backward()
        assert_close(gradients(model), gradients(oracle))
    assert sync.last_step.number == 3
    return digest(model, gradients(model))


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "whole_step"), [("inductor", False), ("aot_eager", True)])
def test_torch_compile(run_ranks, backend, whole_step):
    assert_identical(run_ranks(2, compiled, backend, whole_step, timeout=280))
