"""Buffers stay equal on all ranks, and SyncBatchNorm equals BatchNorm on the whole batch."""

import pytest
import torch
from torch import nn
from torch_support import (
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
    split,
    start,
)

import libddp
from libddp.torch import SyncBatchNorm, sync_gradients


def validating():
    start()
    model = mlp(nn.BatchNorm1d(8), SyncBatchNorm(8))
    sync_gradients(model)
    states = []
    for step in range(3):
        loss(model.train(), shard(batch(step))).backward()
        states.append(digest(model))
        if rank() == 0:
            before = operations()
            with torch.inference_mode():
                model.eval()(batch(50)[0])
            assert operations() == before
    score = loss(model.eval(), shard(batch(99))).detach()
    libddp.world().allreduce(score, "avg")
    assert_close(score, loss(plain_copy(model), batch(99)))
    assert len(set(states)) == 3
    return states


def test_validation_in_shards_or_on_rank_0_alone_gives_one_score(run_ranks):
    assert_identical(run_ranks(3, validating))


def rank_0_has_nan():
    start()
    model = mlp(nn.BatchNorm1d(8))
    sync = sync_gradients(model)
    oracle = plain_copy(model)
    value = loss(model, [t * (1 if rank() else torch.nan) for t in batch(0)])
    value.backward() if rank() else sync.sit_out()
    loss(oracle, batch(0))
    assert_close(model.state_dict(), oracle.state_dict())
    return digest(model)


def test_buffers_come_from_a_rank_that_took_part(run_ranks):
    assert_identical(run_ranks(2, rank_0_has_nan))


def several_forwards():
    start()
    model = mlp(nn.BatchNorm1d(8))
    sync_gradients(model)
    oracle = plain_copy(model)
    first, second, third = (loss(model, shard(batch(step))) for step in range(3))
    (first + second).backward()
    third.backward()
    for step in range(3):
        (sum(loss(oracle, shard(batch(step), owner)) for owner in (0, 1)) / 2).backward()
    assert_close(gradients(model), gradients(oracle))
    return digest(model)


def test_several_forward_passes_before_backward(run_ranks):
    assert_identical(run_ranks(2, several_forwards))


def odd_buffers():
    start()
    bare, model = mlp(), mlp()

    def fill():
        torch.manual_seed(rank() + 10 * operations())
        model.register_buffer("flags", torch.rand(7) < 0.5)
        model.register_buffer("short", torch.randint(999, (3,), dtype=torch.int16))
        model.register_buffer("turned", torch.randn(3, 5).T)
        model.register_buffer("expanded", torch.randn(1, 4).expand(3, 4), persistent=False)
        model.register_buffer("conjugate", torch.randn(2, dtype=torch.complex64).conj())
        model.register_buffer("nothing", torch.randn(0))
        model.register_buffer("large", torch.randn(10_000))
        for index in range(50):
            model.register_buffer(f"small{index}", torch.randn(()))
        return digest(dict(model.named_buffers()))

    def cost_of_step(trained):
        before = operations()
        loss(trained, batch(0)).backward()
        return operations() - before

    fill()
    sync_gradients(bare)
    sync_gradients(model)
    initial = digest(dict(model.named_buffers()))
    own = fill()
    assert cost_of_step(model) <= cost_of_step(bare) + 2
    final = digest(dict(model.named_buffers()))
    assert (final == own) == (rank() == 0)
    return initial, final


def test_buffers_of_any_kind_travel_in_few_collectives(run_ranks):
    assert_identical(run_ranks(2, odd_buffers))


def private_buffers():
    start()
    model = mlp()
    model.register_buffer("cache", torch.full((1 + rank(),), rank()))
    sync = sync_gradients(model, sync_buffers=False)
    with sync.join():
        for step in range(1 + rank()):
            loss(model, batch(step)).backward()
    return model.cache.tolist()


def test_buffers_can_be_left_alone(run_ranks):
    assert run_ranks(2, private_buffers) == [[0], [1, 1]]


def normalising(options):
    start()
    model = nn.Sequential(
        nn.Conv1d(2, 4, 2), SyncBatchNorm(4, **options), nn.Flatten(), nn.Tanh(), nn.Linear(8, 3)
    )
    twins = Twins(model)
    for step, counts in enumerate([[4, 4, 4], [1, 9, 2], [0, 5, 3], [0, 0, 1]]):
        data = batch(step, sum(counts), shape=(2, 3))
        value = loss(model, split(data, counts)[rank()])
        twins.sync.set_weight(counts[rank()])
        value.backward()
        loss(twins.oracle, data).backward()
        twins.update()
    return twins.check()


@pytest.mark.parametrize(
    "options", [{}, {"affine": False}, {"momentum": None}, {"track_running_stats": False}], ids=str
)
def test_sync_batch_norm_with_unequal_and_empty_batches(run_ranks, options):
    assert_identical(run_ranks(3, normalising, options))


def weights_unlike_sizes():
    start()
    twins = Twins(mlp(SyncBatchNorm(8), nn.Tanh(), SyncBatchNorm(8)))
    weights = [[10, 1000], [3, 2]]
    for micro, (inputs, targets) in enumerate([batch(0), batch(1)]):
        twins.sync.set_weight(weights[micro][rank()])
        value = loss(twins.model, shard((inputs, targets)))
        if micro == 0:
            with twins.sync.no_sync():
                value.backward()
        else:
            value.backward()
        errors = (twins.oracle(inputs) - targets).square().chunk(2)
        sum(w * e.mean() / 1015 for w, e in zip(weights[micro], errors, strict=True)).backward()
    twins.update()
    return twins.check()


def test_sync_batch_norm_under_any_weights_and_accumulation(run_ranks):
    assert_identical(run_ranks(2, weights_unlike_sizes))


def precision(dtype, offset, tolerance):
    start(torch.float32)
    layer = SyncBatchNorm(4)
    sync_gradients(layer)
    whole = (batch(0, 30, shape=(4, 2, 2))[0] + offset).to(dtype)
    own = shard([whole])[0].contiguous(memory_format=torch.channels_last).requires_grad_()
    output = layer(own)
    output.sin().sum().backward()
    exact = whole.double().requires_grad_()
    expected = nn.functional.batch_norm(exact, None, None, training=True)
    expected.sin().sum().backward()
    assert output.dtype == dtype
    assert output.stride() == own.stride()
    for actual, wanted in (output, expected), (own.grad, exact.grad):
        assert_close(actual.double(), shard([wanted])[0], rtol=0, atol=tolerance)
    return digest(layer)


@pytest.mark.parametrize(
    ("dtype", "offset", "tolerance"), [(torch.float32, 1e4, 5e-3), (torch.bfloat16, 0, 5e-2)]
)
def test_sync_batch_norm_with_a_large_mean_or_16_bits(run_ranks, dtype, offset, tolerance):
    assert_identical(run_ranks(2, precision, dtype, offset, tolerance))


def misusing():
    start()
    model = nn.ModuleDict({"left": SyncBatchNorm(6), "right": SyncBatchNorm(6)})
    sync_gradients(model)
    with pytest.raises(ValueError, match=r"shape \(N, 6, ...\)"):
        model["left"](torch.ones(4, 5))
    with pytest.raises(ValueError, match="more than 1 value"):
        model["left"](torch.ones(rank(), 6))
    with pytest.raises(libddp.Error, match=r"Rank 0 .*'left'.* rank 1 .*'right'"):
        model[["left", "right"][rank()]](batch(0)[0])
    return True


def test_misuse_of_sync_batch_norm_is_an_error_on_all_ranks(run_ranks):
    assert_identical(run_ranks(2, misusing))


def converting():
    start()
    shared = nn.BatchNorm1d(8, eps=0.1, momentum=0.3)
    model = mlp(shared, nn.SyncBatchNorm(8).eval(), shared)
    with pytest.raises(libddp.UnsupportedError, match=r"'2' is a torch.*convert_sync_batchnorm"):
        sync_gradients(model)
    tensors = model.state_dict(keep_vars=True)
    assert SyncBatchNorm.convert_sync_batchnorm(model) is model
    assert [type(layer) for layer in model[1:4]] == [SyncBatchNorm] * 3
    assert model[1] is model[3]
    assert (model[1].eps, model[1].momentum, model[2].training) == (0.1, 0.3, False)
    assert all(t is tensors[name] for name, t in model.state_dict(keep_vars=True).items())
    assert type(SyncBatchNorm.convert_sync_batchnorm(nn.BatchNorm2d(1))) is SyncBatchNorm

    class WithActivation(nn.BatchNorm1d):
        def forward(self, inputs):
            return super().forward(inputs).relu()

    with pytest.raises(libddp.UnsupportedError, match="'1' is a WithActivation"):
        SyncBatchNorm.convert_sync_batchnorm(mlp(WithActivation(8)))
    return Twins(model).train()


def test_the_converter_keeps_tensors_and_settings(run_ranks):
    assert_identical(run_ranks(2, converting))
