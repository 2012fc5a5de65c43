"""GradScaler, clipping and compression, against one process with torch's own."""

import math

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
    merge,
    mlp,
    operations,
    rank,
    shard,
    size,
    split,
    start,
)

import libddp
import libddp.torch
from libddp.torch import GradScaler, _tensors, clip_grad_norm_, clip_grad_value_


def count_passes():
    """Returns a list that gets an entry for each pass over gradients besides the fused one."""
    passes, lend = [], _tensors._lent
    _tensors._lent = lambda tensors, writes: passes.append(writes) or lend(tensors, writes=writes)
    return passes


class ScaledTwins(Twins):
    """The oracle has torch's scaler."""

    def __init__(self, model, scaler=GradScaler, **options):
        super().__init__(model, **options)
        self.scaler = scaler("cpu", 1024.0, growth_interval=3)
        self.oracle_scaler = torch.amp.GradScaler("cpu", 1024.0, growth_interval=3)

    def backward(self, data):
        self.sync.set_weight(len(shard(data)[0]))
        self.scaler.scale(loss(self.model, shard(data))).backward()
        self.oracle_scaler.scale(loss(self.oracle, data)).backward()

    def unscale(self):
        self.scaler.unscale_(self.optimizer)
        self.oracle_scaler.unscale_(self.oracle_optimizer)

    def update(self, set_to_none=True):
        for scaler, optimizer in (
            (self.scaler, self.optimizer),
            (self.oracle_scaler, self.oracle_optimizer),
        ):
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none)
        assert self.scaler.get_scale() == self.oracle_scaler.get_scale()
        return self.check()

    def warm_up(self):
        for step in 100, 101:
            self.backward(batch(step))
            self.update()


def poison(parameter):
    def hook(gradient):
        handle.remove()
        return gradient.index_fill(0, torch.tensor(0), math.inf)

    handle = parameter.register_hook(hook)


def training(whose_scaler, norm_type, fused):
    start()
    twins = ScaledTwins(
        mlp(),
        GradScaler if whose_scaler == "libddp" else torch.amp.GradScaler,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), 0.01, fused=fused),
    )
    passes = count_passes()
    for step in range(12):
        overflows, limit = step in (4, 5, 9), 0.05 if step % 2 else 100
        before = digest(twins.model, twins.optimizer)
        if overflows:
            poison(twins.oracle[0].bias)
            if rank() == 1:
                poison(twins.model[0].bias)
        passes.clear()
        twins.backward(batch(step))
        twins.unscale()
        collectives = operations()
        norm = clip_grad_norm_(twins.model.parameters(), limit, norm_type)
        assert operations() == collectives
        expected = nn.utils.clip_grad_norm_(twins.oracle.parameters(), limit, norm_type)
        assert_close(norm, expected)
        twins.update()
        assert (digest(twins.model, twins.optimizer) == before) == overflows
        if whose_scaler == "libddp" and step > 0 and not overflows:
            assert passes == ([True] if step % 2 else [])
    return digest(twins.model, twins.optimizer, twins.scaler)


@pytest.mark.parametrize(
    ("whose_scaler", "norm_type", "fused"),
    [("libddp", 2, False), ("libddp", math.inf, True), ("torch", 2, False)],
)
def test_scaling_clipping_and_one_ranks_overflow_follow_one_process(
    run_ranks, whose_scaler, norm_type, fused
):
    assert_identical(run_ranks(3, training, whose_scaler, norm_type, fused))


def editing():
    start()
    twins = Twins(mlp())
    edits = [
        lambda model: None,
        lambda model: None,
        lambda model: model[0].weight.grad[3, 2].add_(5),
        lambda model: model[0].bias.grad.data.mul_(2),
        lambda model: setattr(model[2].bias, "grad", torch.ones(3)),
        lambda model: setattr(model[2].weight, "grad", None),
        lambda model: setattr(model[0].weight, "grad", torch.ones(8, 12)[:, ::2]),
    ]
    for step, edit in enumerate(edits):
        for clips in "all", "some", "values", "twice", "norm 3":
            loss(twins.model, shard(batch(step))).backward()
            loss(twins.oracle, batch(step)).backward()
            norms = []
            for model, utilities in zip(twins, (libddp.torch, nn.utils), strict=True):
                edit(model)
                chosen = list(model.parameters())[: 2 if clips == "some" else None]
                if clips in ("values", "twice"):
                    utilities.clip_grad_value_(chosen, 0.02)
                if clips != "values":
                    norms.append(
                        utilities.clip_grad_norm_(chosen, 0.03, 3 if clips == "norm 3" else 2)
                    )
            assert_close(norms[:1], norms[1:])
            twins.update()
    return twins.check()


def test_clipping_computes_afresh_whenever_the_fused_results_do_not_apply(run_ranks):
    assert_identical(run_ranks(2, editing))


def unusual_loop(kind):
    start()
    model = mlp(nn.Linear(8, 8))
    if kind == "sparse":
        model = WithTable(model)
    twins = ScaledTwins(model, optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.05))
    if not kind.startswith("scaled"):
        twins.warm_up()
    for step in range(4):
        data = batch(step, 24)
        if kind == "two backward passes":
            twins.backward(data)
            twins.backward(batch(step + 50))
        elif kind == "micro-batches":
            parts = split(batch(step, 40), [3, 11, 1, 20, 5])[: 5 if step < 3 else 3]
            *first, last = parts[rank() :: size()]
            with twins.sync.no_sync():
                for part in first:
                    twins.sync.set_weight(len(part[0]))
                    twins.scaler.scale(loss(twins.model, part)).backward()
            twins.sync.set_weight(len(last[0]))
            twins.scaler.scale(loss(twins.model, last)).backward()
            twins.oracle_scaler.scale(loss(twins.oracle, merge(parts))).backward()
        elif kind == "sitting out":
            if rank() == step % 2:
                twins.sync.sit_out()
            else:
                twins.scaler.scale(loss(twins.model, data)).backward()
            twins.oracle_scaler.scale(loss(twins.oracle, data)).backward()
        else:
            twins.backward(data)
        limit = 0.01 * twins.scaler.get_scale()
        for model, utilities in zip(twins, (libddp.torch, nn.utils), strict=True):
            if kind == "scaled gradients are edited":
                model[0].bias.grad.add_(100)
            if kind == "clipping before unscale_":
                utilities.clip_grad_norm_(model.parameters(), limit)
        twins.update(set_to_none=step % 2 == 0)
    return twins.check()


class WithTable(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network, self.table = network, nn.Embedding(5, 3, sparse=True)

    def forward(self, inputs):
        return self.network(inputs) + self.table((inputs[:, 0] > 0).long())


@pytest.mark.parametrize(
    "kind",
    [
        "two backward passes",
        "micro-batches",
        "sitting out",
        "scaled gradients are edited",
        "clipping before unscale_",
        "sparse",
    ],
)
def test_unusual_loops_keep_torchs_meaning(run_ranks, kind):
    assert_identical(run_ranks(2, unusual_loop, kind))


def joining():
    start()
    twins = ScaledTwins(mlp())
    with twins.sync.join(twins.optimizer, twins.scaler):
        for step in range(4 if rank() else 0):
            twins.scaler.scale(loss(twins.model, batch(step))).backward()
            twins.scaler.step(twins.optimizer)
            twins.scaler.update()
            twins.optimizer.zero_grad()
    for step in range(4):
        twins.oracle_scaler.scale(loss(twins.oracle, batch(step))).backward()
        twins.oracle_scaler.step(twins.oracle_optimizer)
        twins.oracle_scaler.update()
        twins.oracle_optimizer.zero_grad()
    twins.warm_up()
    return twins.check()


def test_a_joined_rank_follows_the_scaler(run_ranks):
    assert_identical(run_ranks(2, joining))


def overflowing_locally(where):
    start()
    twins = ScaledTwins(mlp())
    twins.warm_up()
    own_shard = nn.Parameter(torch.ones(2))
    if where == "in a shard":
        scaler, optimizer = GradScaler(comm=libddp.world()), torch.optim.SGD([own_shard])
        scaler.scale(own_shard.sum()).backward()
        spoiled = own_shard
    else:
        scaler, optimizer, spoiled = twins.scaler, twins.optimizer, twins.model[2].bias
        twins.backward(batch(0))
    if rank() == 1:
        spoiled.grad[1] = math.nan
    before, scale = digest(twins.model, own_shard, optimizer), scaler.get_scale()
    scaler.step(optimizer)
    scaler.update()
    return digest(twins.model, own_shard, optimizer) == before, scaler.get_scale() / scale


@pytest.mark.parametrize("where", ["after backward", "in a shard"])
def test_all_ranks_skip_for_a_value_that_only_one_can_see(run_ranks, where):
    assert run_ranks(3, overflowing_locally, where) == [(True, 0.5)] * 3


def getting_stuck():
    start()
    twins, scaler = Twins(mlp()), GradScaler(init_scale=8, min_scale=2)
    with pytest.raises(libddp.NotFiniteError) as caught:
        for step in range(10):
            if rank() == 2:
                poison(twins.model[2].weight)
            twins.optimizer.zero_grad()
            scaler.scale(loss(twins.model, batch(step))).backward()
            scaler.step(twins.optimizer)
            scaler.update()
    twins.optimizer.zero_grad()
    twins.train(1)
    return step, str(caught.value)


def test_a_scale_stuck_at_the_floor_names_the_tensor_and_the_rank(run_ranks):
    for step, message in run_ranks(3, getting_stuck):
        assert step == 2 and '("2.weight"), from rank 2' in message


def in_16_bits(dtype, kind):
    start(torch.float32)
    twins, scaler = Twins(mlp()), GradScaler(init_scale=256, enabled=dtype is torch.float16)
    model, optimizer = twins.model, twins.optimizer
    masters = [nn.Parameter(parameter.detach().clone()) for parameter in model.parameters()]
    if kind == "master weights":
        model.to(dtype)
        optimizer = torch.optim.SGD(masters, lr=0.05, momentum=0.9)
    for step in range(5):
        inputs, targets = shard(batch(step))
        model.zero_grad()
        with torch.autocast("cpu", dtype, enabled=kind == "autocast"):
            outputs = model(inputs.to(model[0].weight.dtype))
        assert outputs.dtype is dtype
        scaler.scale((outputs.float() - targets).square().mean()).backward()
        if kind == "master weights":
            for master in masters:
                master.grad = torch.empty_like(master)
            libddp.torch.copy_tensors(gradients(model).values(), [m.grad for m in masters])
        scaler.step(optimizer)
        scaler.update()
        if kind == "master weights":
            libddp.torch.copy_tensors(masters, model.parameters())
        twins.oracle_optimizer.zero_grad()
        loss(twins.oracle, batch(step)).backward()
        twins.oracle_optimizer.step()
    tolerance = 2 * torch.finfo(dtype).eps
    assert_close(
        model.state_dict(), twins.oracle.state_dict(), atol=tolerance, rtol=0, check_dtype=False
    )
    return digest(model, optimizer)


@pytest.mark.parametrize("kind", ["autocast", "master weights"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_training_stays_near_float32(run_ranks, dtype, kind):
    assert_identical(run_ranks(2, in_16_bits, dtype, kind))


def compressing(wire):
    start(torch.float32)
    model, scaler = mlp(), GradScaler(init_scale=1024, growth_interval=3)
    twins = Twins(model, compression=wire, error_feedback=True)
    idle = torch.optim.SGD(model.parameters(), lr=0)

    def step():
        idle.zero_grad()
        scaler.scale(loss(model, shard(batch(0)))).backward()
        scaler.step(idle)
        scaler.update()
        return model[0].weight.grad.clone()

    loss(twins.oracle, batch(0)).backward()
    exact, results = twins.oracle[0].weight.grad, [step() for _ in range(16)]
    first_error = (results[0] - exact).abs().max()
    assert 1e-6 < first_error < torch.finfo(wire).eps
    assert (sum(results) / 16 - exact).abs().max() < first_error / 5

    saved, after_saving = twins.sync.residuals(), step()
    twins.sync.load_residuals(saved)
    assert torch.equal(step(), after_saving) and not torch.equal(step(), after_saving)
    with pytest.raises(libddp.ArgumentError, match=r"'0\.bias' has a residual here but not"):
        twins.sync.load_residuals({})
    return digest(results)


@pytest.mark.parametrize("wire", [torch.bfloat16, torch.float16], ids=str)
def test_compression_with_error_feedback_under_a_changing_scale(run_ranks, wire):
    assert_identical(run_ranks(3, compressing, wire, env={"LIBDDP_HOST_RANKS": 1}))


def reducing_by_hand():
    start()
    calls = []

    def gather_and_add(bucket, comm):
        calls.append(len(bucket))
        if len(calls) > 20 and comm.rank == 1:
            raise KeyError("no such codebook")
        parts = bucket.new_empty(comm.size, len(bucket))
        comm.allgather(bucket, parts)
        bucket.copy_(parts.sum(0))

    twins = Twins(mlp(), reduce=gather_and_add, bucket_bytes=64)
    result = twins.train(5)
    assert len(calls) == 20
    with pytest.raises(libddp.Error, match="no such codebook"):
        twins.train(1)
    return result


def test_a_users_reduction_trains_and_its_exception_reaches_all(run_ranks):
    assert_identical(run_ranks(2, reducing_by_hand))


def misusing():
    start()
    twins = ScaledTwins(mlp())
    scaler, optimizer = twins.scaler, twins.optimizer
    for value in 0.0, -1.0, math.nan:
        for call in lambda v: GradScaler(init_scale=v), scaler.update:
            with pytest.raises(libddp.ArgumentError, match="scale is"):
                call(value)
    with pytest.raises(libddp.StateError, match="no step to count"):
        scaler.update()
    twins.backward(batch(0))
    twins.unscale()
    with pytest.raises(libddp.StateError, match="after unscale_"):
        scaler.unscale_(optimizer)
    with pytest.raises(libddp.ArgumentError, match="max_norm is -1"):
        clip_grad_norm_(twins.model.parameters(), -1)
    twins.update()

    half = nn.Parameter(torch.ones(2, dtype=torch.float16))
    half.grad = torch.full_like(half, math.inf)
    with pytest.raises(libddp.ArgumentError, match="master weights"):
        scaler.step(torch.optim.SGD([half]))
    with pytest.raises(libddp.NotFiniteError, match="parameter 0"):
        clip_grad_norm_(half, 1, error_if_nonfinite=True)
    clip_grad_value_(half, 1)
    assert half.grad.isinf().all()

    scaler.update(2.0 + rank())
    with pytest.raises(libddp.MismatchError, match="loss scale"):
        twins.backward(batch(1))
        scaler.step(optimizer)


def test_misuse_is_an_error_that_names_its_remedy(run_ranks):
    run_ranks(2, misusing)


def test_copies_follow_the_values_through_any_layout():
    values = torch.arange(120.0).view(2, 3, 4, 5)
    layouts = [
        torch.clone,
        lambda t: t.contiguous(memory_format=torch.channels_last),
        lambda t: t.repeat_interleave(2, -1)[..., ::2],
    ]
    for source in layouts:
        for target in layouts:
            out = target(torch.zeros_like(values, dtype=torch.bfloat16))
            assert libddp.torch.copy_tensors([source(values)], [out], 0.5).max_abs == 59.5
            assert torch.equal(out.float(), values / 2)
