"""A failure on a GPU names the rank, and frees a survivor that waits for its stream."""

import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch_gpu_support import GPU, LAYOUTS, share_the_card
from torch_support import batch, loss, mlp

import libddp
import libddp.torch

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize(("size", "transport"), LAYOUTS)]


def error_of_all_reduce(group, count=1000):
    """NCCL's call returns at once, so its error comes from a later one."""
    with pytest.raises(dist.DistBackendError) as raised:
        dist.all_reduce(torch.ones(count, device=GPU), group=group)
        torch.cuda.synchronize()
        dist.barrier(group)
    return raised.value


def connected_group():
    group = dist.new_group()
    dist.all_reduce(ones := torch.ones(1000, device=GPU), group=group)
    assert ones[0] == 2
    return group


def fail_in_three_ways(transport):
    share_the_card(transport)
    dist.init_process_group("ddp")
    rank = dist.get_rank()

    error = error_of_all_reduce(connected_group(), 1000 + 24 * rank)
    assert isinstance(error.__cause__, libddp.MismatchError)
    assert all(part in str(error) for part in ("1000", "1024", "ank 1")), error

    group = connected_group()
    if rank == 0:
        group._get_backend(GPU).set_timeout(timedelta(seconds=1))
        error = error_of_all_reduce(group)
        assert isinstance(error.__cause__, libddp.TimeoutError) and "ank 1" in str(error), error
    dist.barrier()

    group = connected_group()
    dist.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    error = error_of_all_reduce(group)
    assert isinstance(error.__cause__, libddp.PeerLostError) and "ank 1" in str(error), error
    assert torch.ones(3, device=GPU).sum() == 3


def test_a_mismatch_a_timeout_and_a_killed_rank(run_ranks, size, transport):
    run_ranks(size, fail_in_three_ways, transport, killed=[1])


def lose_a_rank_and_train_on(transport):
    share_the_card(transport)
    torch.manual_seed(0)
    model, oracle = mlp().to(GPU), mlp()
    oracle.load_state_dict(model.state_dict())
    sync = libddp.torch.sync_gradients(model)
    optimizers = [torch.optim.SGD(each.parameters(), 0.05, 0.9) for each in (model, oracle)]
    place, errors = {"step": 0}, []
    while (step := place["step"]) < 5:
        if step == 2 and sync.comm.size == 2:
            torch.cuda.synchronize()
            sync.comm.barrier()
            if sync.comm.rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
        try:
            optimizers[0].zero_grad()
            loss(model, [tensor.to(GPU) for tensor in batch(step)]).backward()
            optimizers[0].step()
            place["step"] += 1
        except libddp.PeerLostError as error:
            errors.append(str(error))
            torch.cuda.synchronize()
            sync.recover(optimizers[0], place)
    for step in range(5):
        optimizers[1].zero_grad()
        loss(oracle, batch(step)).backward()
        optimizers[1].step()
    torch.testing.assert_close(model.state_dict(), oracle.state_dict(), check_device=False)
    assert len(errors) == 1 and "ank 1" in errors[0], errors


def test_the_survivor_recovers(run_ranks, size, transport):
    run_ranks(size, lose_a_rank_and_train_on, transport, killed=[1])
