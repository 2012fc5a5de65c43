"""N ranks train what one process would, with the same bits everywhere."""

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
    rank,
    shard,
    size,
    split,
    start,
)

import libddp.torch


def train_epochs(distributed, ranks):
    """100 steps in float32. An epoch's last batch has 3 samples, so a fourth rank gets none."""
    torch.manual_seed(rank() if distributed else 0)
    model = mlp(nn.BatchNorm1d(8))
    model[0].bias = None  # its gradient would be rounding noise, which Adam amplifies
    if distributed:
        libddp.torch.SyncBatchNorm.convert_sync_batchnorm(model)
        sync = libddp.torch.sync_gradients(model, bucket_bytes=128)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    epoch = split(batch(0, samples=4 * 8 * ranks + 3), 8 * ranks)
    for data in epoch * 20:
        if distributed:
            data = shard(data)
            sync.set_weight(len(data[0]))
        optimizer.zero_grad()
        loss(model, data).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_100_steps_follow_one_process_and_repeat_exactly(run_ranks, ranks):
    states = run_ranks(ranks, train_epochs, True, ranks) + run_ranks(
        ranks, train_epochs, True, ranks
    )
    assert_identical([digest(state) for state in states])
    [expected] = run_ranks(1, train_epochs, False, ranks)
    torch.testing.assert_close(states[0], expected, rtol=1e-4, atol=1e-5)


def train_epochs_on_hosts(ranks):
    state = train_epochs(True, ranks)
    world = libddp.world()
    return state, world.host(), world.counters().network_bytes_sent


@pytest.mark.parametrize(("per_host", "hosts"), [(1, [0, 1]), (2, [0, 0, 1]), (2, [0, 0, 1, 1])])
def test_100_steps_across_hosts_follow_one_process(run_ranks, per_host, hosts):
    ranks = len(hosts)
    results = run_ranks(ranks, train_epochs_on_hosts, ranks, env={"LIBDDP_HOST_RANKS": per_host})
    states, found_hosts, sent = zip(*results, strict=True)
    assert list(found_hosts) == hosts
    assert sent[0] > 0
    assert_identical([digest(state) for state in states])
    [expected] = run_ranks(1, train_epochs, False, ranks)
    torch.testing.assert_close(states[0], expected, rtol=1e-4, atol=1e-5)


def one_line():
    start()
    model = mlp()
    libddp.torch.sync_gradients(model)
    torch.manual_seed(100)
    oracle = mlp()
    assert digest(model) == digest(oracle)
    loss(model, shard(batch(0))).backward()
    loss(oracle, batch(0)).backward()
    assert_close(gradients(model), gradients(oracle))
    return digest(gradients(model))


def test_one_line_gives_rank_0s_parameters_and_the_mean_gradient(run_ranks):
    assert_identical(run_ranks(3, one_line))


def zeroing(set_to_none, overlap):
    start()
    return Twins(mlp(), overlap=overlap, bucket_bytes=64).train(set_to_none=set_to_none)


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_both_kinds_of_zero_grad(run_ranks, set_to_none, overlap):
    assert_identical(run_ranks(2, zeroing, set_to_none, overlap))


def tokens():
    start()
    twins = Twins(mlp())
    data = batch(0, samples=1010)
    twins.sync.set_weight(torch.tensor([10, 1000])[rank()])
    loss(twins.model, split(data, [10, 1000])[rank()]).backward()
    loss(twins.oracle, data).backward()
    twins.update()
    assert twins.sync.last_step == libddp.torch.Step(1, False, 1010.0, ())
    loss(twins.model, shard(data)).backward()
    assert twins.sync.last_step.total_weight == 2
    return twins.check()


def test_weights_of_10_and_1000_tokens_hold_for_one_step(run_ranks):
    assert_identical(run_ranks(2, tokens))


def accumulate(twins, parts):
    for part in parts[:-1]:
        with twins.sync.no_sync():
            twins.sync.set_weight(len(part[0]))
            loss(twins.model, part).backward()
    twins.sync.set_weight(len(parts[-1][0]))
    loss(twins.model, parts[-1]).backward()


def weighted_accumulation(set_to_none):
    start()
    twins = Twins(mlp(), bucket_bytes=64)
    plans = [([3, 1, 5], [2, 9]), ([4], [0, 6, 0, 2]), ([7, 0], [0, 0]), ([2, 2], [1, 3, 0])]
    for step, plan in enumerate(plans):
        data = batch(step, samples=sum(map(sum, plan)))
        own = split(data, [sum(counts) for counts in plan])[rank()]
        accumulate(twins, split(own, plan[rank()]))
        loss(twins.oracle, data).backward()
        twins.update(set_to_none)
    return twins.check()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_unequal_micro_batches_equal_one_large_batch(run_ranks, set_to_none):
    assert_identical(run_ranks(2, weighted_accumulation, set_to_none))


def nan_micro_batch():
    start()
    twins = Twins(mlp())
    for bad in range(3):
        for micro in range(3):
            own = shard(batch(micro))
            twins.sync.set_weight(0 if micro == bad else len(own[0]))
            value = loss(twins.model, own) * (torch.nan if micro == bad else 1)
            if micro < 2:
                with twins.sync.no_sync():
                    value.backward()
            else:
                value.backward()
        loss(twins.oracle, merge([batch(micro) for micro in range(3) if micro != bad])).backward()
        twins.update()
    return twins.check()


def test_weight_zero_leaves_out_a_nan_micro_batch(run_ranks):
    assert_identical(run_ranks(2, nan_micro_batch))


def plain_accumulation():
    start()
    twins = Twins(mlp())
    for step in range(3):
        with twins.sync.no_sync():
            loss(twins.model, shard(batch(step))).backward()
        for later in 10, 20:  # the second adds to a gradient that is already a mean
            loss(twins.model, shard(batch(step + later))).backward()
        for offset in 0, 10, 20:
            loss(twins.oracle, batch(step + offset)).backward()
        twins.update()
    return twins.check()


def test_passes_without_weights_add_up_as_in_one_process(run_ranks):
    assert_identical(run_ranks(3, plain_accumulation))


def abandoned_accumulation(set_to_none, weight_first):
    start()
    twins = Twins(mlp())
    with twins.sync.no_sync():
        twins.sync.set_weight(50 + rank())
        loss(twins.model, batch(9)).backward()
    if weight_first:
        twins.sync.set_weight(1 + 4 * rank())
    twins.optimizer.zero_grad(set_to_none)
    if not weight_first:
        twins.sync.set_weight(1 + 4 * rank())
    loss(twins.model, split(batch(0, 6), [1, 5])[rank()]).backward()
    loss(twins.oracle, batch(0, 6)).backward()
    twins.update()
    return twins.check()


@pytest.mark.parametrize("weight_first", [True, False])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_also_clears_the_accumulated_weight(run_ranks, set_to_none, weight_first):
    assert_identical(run_ranks(2, abandoned_accumulation, set_to_none, weight_first))


def own_communicator():
    start()
    with libddp.Communicator(rank=0, size=1) as alone:
        separate, shared = Twins(mlp(), comm=alone), Twins(mlp())
        own = shard(batch(0))
        (loss(separate.model, own) + loss(shared.model, own)).backward()
        (loss(separate.oracle, own) + loss(shared.oracle, batch(0))).backward()
        separate.update()
        shared.update()
    assert size() == 2
    return separate.check(), shared.check()


def test_each_model_uses_its_own_communicator(run_ranks):
    first, second = run_ranks(2, own_communicator)
    assert first[0] != second[0]
    assert first[1] == second[1]
