"""A spread optimizer's state: saved, loaded, moved between jobs, and given back."""

import copy
import gc
import io
import os
import pickle
import signal
import weakref

import pytest
import torch
from strategy_support import SHARDED, Pair, adamw, amsgrad, run_each_way, uneven_model
from torch import nn
from torch_support import assert_close, assert_identical, batch, loss, rank, size, start

import libddp
import libddp.torch


def saved(*objects):
    file = io.BytesIO()
    torch.save([found.state_dict() for found in objects], file)
    return file.getvalue()


def load(objects, file):
    for found, state in zip(objects, torch.load(io.BytesIO(file)), strict=True):
        found.load_state_dict(state)


def resume(strategies, files):
    start()
    results = []
    for strategy, optimizer, file in zip(strategies, [adamw, amsgrad], files, strict=True):
        pair = Pair(strategy, optimizer)
        pair.train(1)  # state that the checkpoint must replace
        load((pair.model, pair.optimizer), file)
        load((pair.oracle, pair.oracle_optimizer), file)
        pair.train(3)
        results.append(saved(pair.model, pair.optimizer))
    return results


def train_alone(optimizer, rounds, file=None):
    start()
    model = uneven_model()
    objects = model, optimizer(model)
    if file:
        load(objects, file)
    for step in [0, 1, 2] * rounds:
        loss(model, batch(step, 13)).backward()
        objects[1].step()
        model.zero_grad()
    return saved(*objects)


def finish_alone(files):
    for optimizer, file in zip([adamw, amsgrad], files, strict=True):
        weights, state = torch.load(io.BytesIO(train_alone(optimizer, 1, file)))
        expected_weights, expected = torch.load(io.BytesIO(train_alone(optimizer, 5)))
        assert_close([weights, state["state"]], [expected_weights, expected["state"]])


def start_alone():
    return [train_alone(adamw, 1), train_alone(amsgrad, 1)]


def test_state_moves_between_world_sizes_and_strategies(run_ranks):
    (files,) = run_ranks(1, start_alone)
    files = run_ranks(3, resume, ["sharded", "sharded_gradients"], files)[2]
    files = run_ranks(2, resume, ["parameter_server", "byteps"], files)[0]
    files = run_ranks(1, resume, ["sharded_gradients", "sharded"], files)[0]
    run_ranks(1, finish_alone, files)


def writes(strategy, optimizer):
    pair = Pair(strategy, optimizer)
    before = saved(pair.model)
    pair.train(2)
    for model in pair.models:
        load([model], before)
    pair.train(2)
    for model in pair.models:
        model[2].weight.data.mul_(0.5)  # moves no version
    pair.train(2)
    if rank() == 0:  # as to validate a moving average
        now = saved(pair.model)
        load([pair.model], before)
        load([pair.model], now)
    pair.train(2)
    pair.sync.check_replicas()
    return pair.check()


def rank_0_loads(strategy, optimizer):
    pair = Pair(strategy, optimizer)
    pair.optimizer.param_groups[0]["lr"] = pair.oracle_optimizer.param_groups[0]["lr"] = 0.005
    pair.train(2)
    file = saved(pair.model, pair.optimizer)
    for is_before_sync in True, False:

        def loaded(model, is_wanted=is_before_sync):
            found = optimizer(model)
            if is_wanted and rank() == 0:
                load((model, found), file)
            return found

        pair = Pair(strategy, loaded)
        if rank() == 0 and not is_before_sync:
            load((pair.model, pair.optimizer), file)
        libddp.torch.broadcast_state(pair.model, pair.optimizer)
        load((pair.oracle, pair.oracle_optimizer), file)
        result = pair.train(2)
    return result


def copies_and_removal(strategy, optimizer):
    pair = Pair(strategy, optimizer)
    pair.train(2)
    pair.backward(batch(2))
    copies = copy.deepcopy(pair.model), pickle.loads(pickle.dumps(pair.model))
    assert len(saved(pair.model[0])) < 4000  # not the whole set
    expected = copy.deepcopy(pair.oracle.state_dict())
    pair.update()
    for found in copies:
        assert_close(found.state_dict(), expected)
        loss(found, batch(rank())).backward()
        assert found[0].weight.grad.any()

    pair.backward(batch(3))
    pair.sync.remove()
    pair.oracle.zero_grad()
    assert pair.sync.state_bytes == 0
    for model in pair.models:
        loss(model, batch(4)).backward()
    pair.update()
    pair.check()
    copy.deepcopy(pair.optimizer)
    pair.sync = libddp.torch.sync_gradients(
        pair.model, strategy="sharded", optimizer=pair.optimizer
    )
    result = pair.train(2)

    replica = weakref.ref(pair.sync._replica)
    del pair, model
    gc.collect()
    assert replica() is None
    return result


def test_writes_loads_copies_and_removal_keep_the_state_right(run_ranks):
    assert_identical(run_ranks(2, run_each_way, writes, rank_0_loads, copies_and_removal))


def write_with_a_dedicated_server():
    start()
    return [check("parameter_server", adamw) for check in (writes, rank_0_loads)]


def test_a_dedicated_server_learns_of_writes_and_loads(run_ranks):
    with libddp.Server() as server:
        env = {"LIBDDP_SERVERS": server.address}
        assert_identical(run_ranks(2, write_with_a_dedicated_server, env=env))
        assert server.load().bytes_received > 0


def change_the_way_to_update():
    start()
    pair = Pair("sharded")
    pair.train(2)
    for optimizer in pair.optimizers:
        optimizer.param_groups[1]["maximize"] = True
    pair.backward(batch(0))
    with pytest.raises(libddp.UnsupportedError, match="load_state_dict"):
        pair.optimizer.step()
    pair.model.zero_grad(), pair.oracle.zero_grad()
    for maximize in True, False:
        for optimizer in pair.optimizers:
            optimizer.param_groups[1]["maximize"] = maximize
            optimizer.load_state_dict(optimizer.state_dict())
        pair.train(2)


def test_loading_chooses_between_the_kernels_and_torchs_own_step(run_ranks):
    run_ranks(2, change_the_way_to_update)


def measure_state():
    start(torch.float32)
    for strategy, optimizer, arrays in zip(SHARDED, [adamw, amsgrad], [2, 3], strict=True):
        model = nn.Sequential(nn.Linear(6, 301), nn.Linear(301, 299), nn.Linear(299, 3))
        own = optimizer(model)
        sync = libddp.torch.sync_gradients(model, strategy=strategy, optimizer=own)
        loss(model, batch(0)).backward()
        own.step()
        share = sync.state_bytes / (arrays * sum(p.nbytes for p in model.parameters()))
        assert share == pytest.approx(1 / size(), rel=0.02)
        assert not own.state


def test_a_rank_keeps_its_share_of_the_state(run_ranks):
    run_ranks(3, measure_state)


def lose_a_rank():
    start()
    pair = Pair("sharded")
    pair.train(2)
    file = saved(pair.model, pair.optimizer)
    libddp.world().barrier()
    if rank() == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises((libddp.PeerLostError, libddp.AbortedError), match="rank 2"):
        loss(pair.model, batch(0)).backward()
    with pytest.raises(libddp.UnsupportedError, match="load a checkpoint"):
        pair.sync.recover(pair.optimizer)
    with pytest.warns(RuntimeWarning, match="starts afresh"):
        pair.sync.remove()
    libddp.world().shrink()
    pair.model.zero_grad()
    pair.sync = libddp.torch.sync_gradients(
        pair.model, strategy="sharded", optimizer=pair.optimizer
    )
    load((pair.model, pair.optimizer), file)
    return pair.train(2)


def test_survivors_go_on_from_a_checkpoint(run_ranks):
    assert_identical(run_ranks(3, lose_a_rank, killed=[2])[:2])
