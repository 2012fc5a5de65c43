"""Drift, late ranks, stopping together, and training on after a rank is killed."""

import logging
import os
import signal
import time

import pytest
import torch
from torch import nn
from torch_support import (
    Twins,
    assert_close,
    assert_identical,
    batch,
    digest,
    loss,
    mlp,
    momentum_sgd,
    plain_copy,
    rank,
    shard,
    size,
    start,
)

import libddp
import libddp.torch

STEPS = 8


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


class Fatal:
    """State whose sending or loading kills its rank, once it is told to."""

    armed = False

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        if self.armed:
            die()


def surviving(victim, moment, second_victim):
    start()
    first_rank = rank()
    model = mlp()
    sync = libddp.torch.sync_gradients(model, bucket_bytes=64)
    oracle = plain_copy(model)
    optimizer, place, fatal = momentum_sgd(model), {"step": 0}, Fatal()
    fatal.armed = first_rank == second_victim
    recoveries = 0
    while place["step"] < STEPS:
        is_fatal_step = place["step"] == 3 and not recoveries
        try:
            if is_fatal_step and first_rank == victim and moment == "in backward":
                model[0].weight.register_hook(die)
            own = shard(batch(place["step"]))
            sync.set_weight(len(own[0]))
            optimizer.zero_grad()
            loss(model, own).backward()
            if is_fatal_step and moment == "before the update":
                # Only the last rank applies this step, so the others must take its state.
                if first_rank == victim:
                    die()
                if rank() < size() - 1:
                    sync.comm.barrier()
            optimizer.step()
            place["step"] += 1
        # The barrier above may meet the last rank's next step before the death is noticed.
        except (libddp.PeerLostError, libddp.AbortedError, libddp.MismatchError):
            recoveries += 1
            sync.recover(optimizer, place, fatal)
            assert sync.comm is libddp.world()
            assert all(parameter.grad is None for parameter in model.parameters())
            resumed_at = place["step"]
    assert sync.comm.job_rank() == first_rank
    sync.check_replicas()

    oracle_optimizer = momentum_sgd(oracle)
    for step in range(STEPS):
        oracle_optimizer.zero_grad()
        loss(oracle, batch(step)).backward()
        oracle_optimizer.step()
    assert_close(model.state_dict(), oracle.state_dict())
    return digest(model, optimizer), size(), sync.last_step.number, resumed_at


@pytest.mark.parametrize(
    ("victim", "moment", "second_victim", "host_ranks"),
    [
        (2, "in backward", None, None),
        (0, "in backward", None, None),
        (0, "in backward", 2, None),
        (0, "before the update", None, None),
        (0, "in backward", None, 2),
    ],
)
def test_survivors_train_on_as_one_process_would(
    run_ranks, victim, moment, second_victim, host_ranks
):
    killed = {victim, second_victim} - {None}
    env = {"LIBDDP_HOST_RANKS": host_ranks}
    results = run_ranks(4, surviving, victim, moment, second_victim, killed=killed, env=env)
    survivors = [result for result in results if result is not None]
    assert_identical(survivors)
    assert survivors[0][1:3] == (4 - len(killed), STEPS)


def behind():
    """The survivors differ in progress by construction: rank 2 alone has applied the step."""
    start()
    twins, place = Twins(mlp()), {"step": 2}
    twins.train(2)
    loss(twins.model, shard(batch(2))).backward()
    loss(twins.oracle, batch(2)).backward()
    if rank() == 2:
        twins.optimizer.step()
        place["step"] = 3
    with libddp.Communicator() as side:
        side.barrier()
    if rank() == 0:
        die()
    twins.sync.recover(twins.optimizer, place)
    twins.oracle_optimizer.step()
    twins.oracle_optimizer.zero_grad()
    assert place == {"step": 3}
    return twins.train(2)


def test_state_comes_from_the_survivor_that_is_furthest_ahead(run_ranks):
    assert_identical(run_ranks(3, behind, killed=[0])[1:])


def loading_on_rank_0_alone(sends_state, check_drift):
    start()
    model = mlp()
    libddp.torch.sync_gradients(model, check_drift=check_drift)
    optimizer = momentum_sgd(model)
    if rank() == 0:
        checkpoint = optimizer.state_dict()
        checkpoint["param_groups"][0]["lr"] = 0.001
        optimizer.load_state_dict(checkpoint)
    if sends_state:
        libddp.torch.broadcast_state(optimizer)
    try:
        for step in range(6):
            optimizer.zero_grad()
            loss(model, shard(batch(step))).backward()
            optimizer.step()
            model[0].weight.data = model[0].weight.data.clone()  # parameters may move
    except libddp.MismatchError as error:
        return step, str(error)
    return None, ""


def test_drift_after_only_rank_0_loaded_a_checkpoint_is_reported(run_ranks):
    for step, message in run_ranks(3, loading_on_rank_0_alone, False, True):
        assert step == 1
        assert '("0.bias") has other values on rank 0' in message
    for arguments in (True, True), (False, False):
        assert run_ranks(3, loading_on_rank_0_alone, *arguments) == [(None, "")] * 3


def checking_in_full():
    start()
    model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Linear(300, 300))
    model.to(memory_format=torch.channels_last)
    model.gaps = nn.Parameter(torch.randn(4, 6)[:, ::2])
    sync = libddp.torch.sync_gradients(model)
    sync.check_replicas()
    for name, parameter in model.named_parameters():
        saved = parameter.detach().clone()
        if rank() == 1:
            parameter.data[(-1,) * parameter.dim()] += 1
        with pytest.raises(libddp.MismatchError, match=rf'"{name}"\) has other values on rank 1'):
            sync.check_replicas()
        parameter.data.copy_(saved)
    sync.check_replicas()


def test_the_full_check_finds_one_element_and_harms_nothing(run_ranks):
    run_ranks(3, checking_in_full)


def warned(moment):
    start()
    twins = Twins(mlp())
    libddp.world().stop_on_signal(signal.SIGUSR1)
    for step in range(STEPS):
        if step == 3 and rank() == 1 and moment == "in backward":
            twins.model[0].weight.register_hook(lambda _: signal.raise_signal(signal.SIGUSR1))
        if step == 3 and moment == "while it waits":
            pids = torch.tensor([os.getpid()])
            libddp.world().broadcast(pids, 1)
            if rank() == 0:
                time.sleep(0.3)
                os.kill(pids.item(), signal.SIGUSR1)
                time.sleep(0.3)
        twins.step(batch(step))
        if twins.sync.should_stop:
            break
    return step, twins.check()


@pytest.mark.parametrize("moment", ["in backward", "while it waits"])
def test_slurms_warning_signal_stops_all_ranks_at_one_step(run_ranks, moment):
    results = run_ranks(3, warned, moment)
    assert_identical(results)
    assert results[0][0] == 3


def stuck_in_the_loader():
    start()
    twins, warnings = Twins(mlp()), []
    twins.train(1)
    with libddp.Communicator(timeout=60) as side:
        if rank() == 0:
            handler = logging.Handler()
            handler.emit = lambda record: warnings.append(record.getMessage())
            logging.getLogger("libddp").addHandler(handler)
            with pytest.raises(libddp.TimeoutError, match=r"rank 1 \(.* has not arrived"):
                twins.train(1)
        side.barrier()
    return [warning for warning in warnings if "has not arrived after" in warning]


def test_a_rank_stuck_in_its_loader_is_named_by_a_warning_and_by_the_timeout(run_ranks):
    env = {"LIBDDP_TIMEOUT": 3, "LIBDDP_LATE_WARNING": 1.5}
    warnings, _ = run_ranks(2, stuck_in_the_loader, env=env)
    assert warnings and all("rank 1 (" in warning for warning in warnings)


def calling_alone():
    start()
    twins = Twins(mlp())
    twins.train(1)
    with pytest.raises(libddp.MismatchError) as caught:
        if rank() == 0:
            libddp.world().allreduce(torch.ones(1), label="validation loss")
        twins.train(1)
    return str(caught.value)


def test_a_collective_on_rank_0_alone_shows_what_each_rank_called(run_ranks):
    for message in run_ranks(2, calling_alone):
        assert "allreduce" in message and "allgather" in message


def killed_with_live_workers():
    start()
    twins = Twins(mlp())
    data = torch.utils.data.TensorDataset(*batch(0, 120))
    loader = torch.utils.data.DataLoader(data, 12, num_workers=1, multiprocessing_context="fork")
    with pytest.raises(libddp.PeerLostError, match=r"rank 1 \("):
        for step, own in enumerate(loader):
            if step == 2 and rank() == 1:
                die()
            began = time.monotonic()
            twins.step(own)
    return step, time.monotonic() - began


def test_a_rank_killed_for_memory_is_missed_although_its_workers_live(run_ranks):
    (step, seconds), _ = run_ranks(2, killed_with_live_workers, killed=[1])
    assert step in (1, 2)
    assert seconds < 4  # a worker notices its parent's end only after 5 s
