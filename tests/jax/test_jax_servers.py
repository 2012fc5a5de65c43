"""Asynchronous training, and servers and workers that die."""

import functools
import os
import runpy
import signal
import subprocess
import time
import uuid
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest
from jax_model import stepper
from jax_support import assert_same_on_all_ranks, place
from source_tree import ROOT
from taking_turns import Turns

import libddp
import libddp.jax as lj
from libddp.jax.optax import distributed, sgd

EXAMPLE = ROOT / "examples" / "strategies_jax.py"
ZEROS, ONES = np.zeros(100, np.float32), np.ones(100, np.float32)


def jit_in_turns(turns, function):
    compiled = jax.jit(function)

    def call(*arguments):
        turns.before_update()
        results = jax.block_until_ready(compiled(*arguments))
        turns.after_update()
        return results

    return call


def accuracies(training, test, *ways):
    """A way is a strategy, a staleness and the length of a worker's turn."""
    example, found = runpy.run_path(EXAMPLE), []
    for strategy, staleness, length in ways:
        jit = functools.partial(jit_in_turns, Turns(length))
        stand_in = SimpleNamespace(grad=jax.grad, nn=jax.nn, jit=jit)
        with mock.patch.dict(example["train"].__globals__, jax=stand_in):
            params = example["train"](*training, strategy, staleness)
        assert_same_on_all_ranks(params)
        found.append(example["accuracy"](params, *test))
    return found


def test_the_asynchronous_modes_reach_the_examples_accuracy(run_jax):
    data = runpy.run_path(EXAMPLE)["digits"]()
    [[synchronous]] = run_jax(1, accuracies, *data, ("allreduce", 0, 1))
    ways = ("parameter_server", 2, 2), ("parameter_server", None, 6)
    others, _ = run_jax(2, accuracies, *data, *ways, timeout=240)
    print(synchronous, others)
    assert synchronous > 0.96 and min(others) > synchronous - 0.01


def ahead_and_alone():
    """Each update subtracts 1 from its worker's element, so the parameters count all steps."""
    rank, _ = place()
    optimizer = distributed(sgd(1.0), strategy="parameter_server", staleness=2)
    update, own = stepper(optimizer).update, np.eye(100, dtype=np.float32)[rank]
    params, state, leads = ZEROS, optimizer.init(ZEROS), []
    for _ in range(10):
        params, state = update(params, state, own)
        leads.append(np.asarray(params)[1] - np.asarray(params)[0])
        time.sleep(0.02 * rank)
    # Asked before settling, which rank 1 cannot get past alone.
    assert optimizer.lost_workers(state, params) == ()
    params, state = optimizer.settle(state, params)
    assert list(np.asarray(params)[:3]) == [-10, -10, 0]
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    for _ in range(10):
        params, state = update(params, state, own)
    params, state = optimizer.settle(state, params)
    return max(leads), list(np.asarray(params)[:2]), optimizer.lost_workers(state, params)


def test_a_worker_keeps_the_bound_and_outlives_another(run_jax):
    with libddp.Server() as server:
        env = {"LIBDDP_SERVERS": server.address}
        [(lead, params, lost), _] = run_jax(2, ahead_and_alone, env=env, killed=[1])
    assert lead <= 2 and (params, lost) == ([-20, -10], (1,))


def without_its_server(strategy, pid):
    optimizer = distributed(sgd(0.5), strategy=strategy)
    update = stepper(optimizer).update
    params, state = update(ZEROS, optimizer.init(ZEROS), ONES)
    assert (np.asarray(params) == -0.5).all()
    lj.world().barrier()
    if lj.world().rank == 0:
        os.kill(pid, signal.SIGKILL)
    with pytest.raises((jax.errors.JaxRuntimeError, libddp.Error)) as caught:
        while True:
            params, state = jax.block_until_ready(update(params, state, ONES))
    return str(caught.value)


@pytest.mark.parametrize("strategy", ["parameter_server", "byteps"])
def test_a_killed_server_is_named_on_every_rank(run_jax, ddp_command, strategy):
    address = f"@{uuid.uuid4().hex}"
    with subprocess.Popen([ddp_command, "serve", "--address", address]) as server:
        try:
            env = {"LIBDDP_SERVERS": address}
            messages = run_jax(2, without_its_server, strategy, server.pid, env=env)
        finally:
            server.kill()
    assert all(address in message for message in messages), messages


def with_no_server():
    optimizer = distributed(sgd(0.5), strategy="parameter_server")
    with pytest.raises(libddp.SettingError, match="no server"):
        optimizer.init(ZEROS)
    with pytest.raises(libddp.SettingError, match="no server"):
        lj.average_gradients(ONES, strategy="byteps")


def test_a_strategy_with_no_server_is_refused(run_jax):
    run_jax(2, with_no_server, env={"LIBDDP_SHARED_SERVERS": 0})
