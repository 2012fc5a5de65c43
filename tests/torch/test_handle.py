"""The model stays a plain one; lifetimes, memory and bad input."""

import copy
import ctypes
import gc
import io
import math
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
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
    start,
)

import libddp
from libddp.torch import SyncBatchNorm, sync_gradients


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def copying():
    start()
    model = mlp(nn.BatchNorm1d(8))
    attributes, keys = set(vars(model)), list(model.state_dict())
    sync_gradients(model)
    loss(model, shard(batch(0))).backward()
    assert (set(vars(model)), list(model.state_dict())) == (attributes, keys)
    assert b"libddp" not in pickle.dumps(model) + saved(model)
    assert model[0].bias.grad.untyped_storage().nbytes() == model[0].bias.nbytes
    if rank() == 0:
        before = operations()
        for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
            loss(other, batch(1)).backward()
        assert operations() == before
    loss(model, shard(batch(1))).backward()
    return digest(model, gradients(model))


def test_copies_and_pickles_are_plain_models(run_ranks):
    assert_identical(run_ranks(2, copying))


def unreferenced():
    start()
    first, second = mlp(), nn.Linear(3, 3)
    sync_gradients(nn.ModuleList([first, second]))
    gc.collect()
    model = nn.Sequential(first, second)
    oracle = plain_copy(model)
    for step in range(2):
        loss(model, shard(batch(step))).backward()
        loss(oracle, batch(step)).backward()
    assert_close(gradients(model), gradients(oracle))
    return digest(gradients(model))


def test_hooks_outlive_the_handle_and_a_temporary_container(run_ranks):
    assert_identical(run_ranks(2, unreferenced))


def deleting():
    start()
    gc.disable()
    model = mlp(SyncBatchNorm(8))
    sync = sync_gradients(model)
    loss(model, batch(0)).backward()
    gradient, expected = model[0].weight.grad, model[0].weight.grad.clone()
    references = [weakref.ref(part) for part in (*model.modules(), *model.parameters())]
    del model
    assert [reference() for reference in references] == [None] * len(references)
    del sync
    assert torch.equal(gradient, expected)
    return Twins(mlp()).train()


def test_a_deleted_model_is_freed_at_once(run_ranks):
    assert_identical(run_ranks(2, deleting))


def removing():
    start()
    twins = Twins(mlp(SyncBatchNorm(8)))
    twins.train(2, set_to_none=False)
    twins.sync.remove()
    twins.sync.remove()
    before = operations()
    for model in twins:
        loss(model, batch(rank())).backward()
    twins.update()
    assert operations() == before
    with pytest.raises(libddp.StateError, match=r"sit_out\(\) was called after remove"):
        twins.sync.sit_out()
    return Twins(twins.model).train()


def test_a_removed_handle_leaves_a_plain_model(run_ranks):
    assert_identical(run_ranks(2, removing))


def removing_on_one_rank():
    start()
    kept, removed = Twins(mlp()), Twins(mlp())
    if rank() == 1:
        removed.sync.remove()
    with pytest.raises(libddp.Error, match="rank 1 has deleted, or whose handle it has removed"):
        (loss(kept.model, batch(0)) + loss(removed.model, batch(0))).backward()
    return True


def test_a_handle_removed_on_one_rank_is_an_error_on_all(run_ranks):
    assert_identical(run_ranks(2, removing_on_one_rank))


def bad_input():
    start()
    with pytest.raises(libddp.ArgumentError, match="not a list"):
        sync_gradients([mlp()])
    with pytest.raises(libddp.ArgumentError, match="bucket_bytes is -1"):
        sync_gradients(mlp(), bucket_bytes=-1)
    with pytest.raises(libddp.UnsupportedError, match=r"'weight' .* lazy"):
        sync_gradients(nn.LazyLinear(2))
    with FakeTensorMode():
        on_gpu = nn.Linear(2, 2, device="cuda")
    with pytest.raises(libddp.UnsupportedError, match=r"'weight' is no plain dense tensor"):
        sync_gradients(on_gpu)
    with pytest.raises(libddp.Error, match="'weight' is on the device meta"):
        sync_gradients(nn.Linear(2, 2, device=["cpu", "meta"][rank()]))

    twins = Twins(mlp())
    with pytest.raises(libddp.StateError, match="'weight' is already synchronised"):
        sync_gradients(twins.model[0])
    for weight in -1, math.nan, math.inf, None, "3", torch.ones(2):
        with pytest.raises(libddp.ArgumentError, match="The weight is"):
            twins.sync.set_weight(weight)
    with pytest.raises(libddp.StateError, match=r"set_weight\(0\)"), twins.sync.no_sync():
        twins.sync.sit_out()
    with pytest.raises(libddp.ArgumentError, match="A str has no state"), twins.sync.join("adam"):
        pass
    with (
        twins.model[0].weight.register_hook(lambda _: twins.sync.set_weight(2)),
        pytest.raises(libddp.StateError, match="during a backward pass"),
    ):
        loss(twins.model, batch(0)).backward()
    return twins.train()


def test_bad_input_names_its_cause_and_harms_nothing(run_ranks):
    assert_identical(run_ranks(2, bad_input))


def proportional_mib():
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    fields = dict(line.split()[:2] for line in lines[1:])
    return (int(fields["Pss_Anon:"]) + int(fields["Pss_Shmem:"])) / 1024


def measuring():
    # Otherwise glibc keeps a few freed gradients in its heap, and the figure shows those too.
    mmap_threshold = -3
    assert ctypes.CDLL(None).mallopt(mmap_threshold, 1 << 20)

    def layers(count):
        return nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(count)))

    warm_up = layers(1)
    sync_gradients(warm_up)
    warm_up(torch.ones(1, 1024)).sum().backward()
    model = layers(16)
    libddp.world().barrier()
    before = proportional_mib()
    samples = []
    for parameter in model.parameters():
        parameter.register_hook(lambda _: samples.append(proportional_mib()))
    sync_gradients(model)
    for _ in range(3):
        model.zero_grad()
        model(torch.ones(1, 1024)).sum().backward()
    libddp.world().barrier()
    return max(samples) - before


def test_memory_is_one_copy_of_the_gradients_from_the_first_step_on(run_ranks):
    gradients_mib, largest_mib = 64, 4
    growth = sum(run_ranks(2, measuring)) / 2
    assert gradients_mib / 2 < growth <= gradients_mib + largest_mib + 16
