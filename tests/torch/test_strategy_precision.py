"""Loss scaling, clipping and 16-bit parameters, when no rank has the whole gradient."""

import copy
import math
from functools import partial

import torch
from strategy_support import Pair, run_each_way, uneven_model
from torch import nn
from torch_support import assert_close, assert_identical, batch, digest, loss, rank, shard

import libddp
import libddp.torch


def clipping(strategy, optimizer):
    pair = Pair(strategy, optimizer)
    for step, (limit, by) in enumerate([(0.1, 2), (100, 2), (0.01, math.inf), (0.02, "value")]):
        pair.backward(batch(step))
        ours, theirs = list(pair.model.parameters()), list(pair.oracle.parameters())
        if by == "value":
            libddp.torch.clip_grad_value_(ours, limit)
            nn.utils.clip_grad_value_(theirs, limit)
        else:
            norm = libddp.torch.clip_grad_norm_(ours, limit, by)
            assert_close(norm, nn.utils.clip_grad_norm_(theirs, limit, by))
        pair.update()
    return pair.check()


def overflow_in_one_shard(strategy, optimizer):
    pair = Pair(strategy, optimizer)
    settings = {"init_scale": 1024.0, "growth_interval": 2}
    scalers = libddp.torch.GradScaler(**settings), torch.amp.GradScaler("cpu", **settings)
    clips = libddp.torch.clip_grad_norm_, nn.utils.clip_grad_norm_
    poison = torch.zeros(37, 13)
    poison[-1, -1] = math.inf
    scales = []
    for step in range(6):
        for which, model in enumerate(pair.models):
            scaler, own = scalers[which], pair.optimizers[which]
            value = loss(model, batch(step) if which else shard(batch(step)))
            is_poisoned = step == 3 and (which or rank() == 0)
            hook = model[2].weight.register_hook(lambda g, on=is_poisoned: g + poison if on else g)
            scaler.scale(value).backward()
            hook.remove()
            if step % 2:
                scaler.unscale_(own)
            clips[which](model.parameters(), 0.2 if step % 2 else 300)  # 300 is meant as scaled
            scaler.step(own)
            scaler.update()
            own.zero_grad()
        assert scalers[0].get_scale() == scalers[1].get_scale()
        scales.append(scalers[0].get_scale())
    assert scales == [1024, 2048, 2048, 1024, 1024, 2048]
    return pair.check()


def masters(strategy, optimizer, dtype):
    """The oracle steps float32 copies. All ranks have one batch, so the mean rounds nothing."""
    model = uneven_model().to(dtype)
    own = optimizer(model)
    libddp.torch.sync_gradients(model, strategy=strategy, optimizer=own, bucket_bytes=512)
    rounded, master = copy.deepcopy(model), copy.deepcopy(model).float()
    expected = optimizer(master)
    for group in own.param_groups + expected.param_groups:
        group["lr"] = 1e-5  # a step that is lost unless there is a master
    scaler = libddp.torch.GradScaler(init_scale=256)
    data = tuple(values.to(dtype) for values in batch(0))
    for step in range(6):
        scaler.scale(loss(model, data)).backward()
        scaler.step(own)
        scaler.update()
        own.zero_grad()
        gradients = torch.autograd.grad(256 * loss(rounded, data), list(rounded.parameters()))
        for parameter, gradient in zip(master.parameters(), gradients, strict=True):
            parameter.grad = gradient.float() / 256
        expected.step()
        rounded.load_state_dict(master.state_dict())
        if step == 2:  # the optimizer comes first, when its masters do not fit the model yet
            weights, saved = copy.deepcopy(model.state_dict()), own.state_dict()
            nn.init.zeros_(model[2].weight)
            own.load_state_dict(saved)
            assert not model[2].weight.any()
            model.load_state_dict(weights)
    state = own.state_dict()["state"]
    ordered = [parameter for group in expected.param_groups for parameter in group["params"]]
    for index, parameter in enumerate(ordered):
        assert_close(state[index].pop("master"), parameter.detach(), rtol=0, atol=2e-7)
    assert_close(state, expected.state_dict()["state"], rtol=2e-2, atol=1e-4)
    assert_close(model.state_dict(), rounded.state_dict())
    return digest(model, state)


def test_clipping_and_scaling_follow_torch(run_ranks):
    assert_identical(run_ranks(3, run_each_way, clipping, overflow_in_one_shard))


def train_in_16_bits():
    checks = [partial(masters, dtype=dtype) for dtype in (torch.bfloat16, torch.float16)]
    return run_each_way(*checks, dtype=torch.float32)


def test_16_bit_parameters_have_float32_masters(run_ranks):
    assert_identical(run_ranks(2, train_in_16_bits))
