"""Asynchronous calls: their Work, their futures, and what they keep alive."""

import gc
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from backend_support import start, store
from shared_support import eventually
from torch.multiprocessing.reductions import StorageWeakRef


def held_back(rank, name):
    """Rank 1 goes on only once rank 0 has called what this returns."""
    if rank == 1:
        store().wait([name])
    return lambda: store().set(name, "")


def pending_work():
    rank, _ = start()
    release = held_back(rank, "go")
    plain, strided = torch.ones(3), torch.ones(3, 2).t()
    work, other = (dist.all_reduce(tensor, async_op=True) for tensor in (plain, strided))
    doubled = other.get_future().then(lambda done: done.value()[0] * 2)
    last = dist.barrier(async_op=True)
    if rank == 0:
        assert not work.is_completed() and not doubled.done()
        with pytest.raises(dist.DistBackendError, match=r"not completed within the 0\.05 s"):
            work.wait(timedelta(seconds=0.05))
        release()
    assert doubled.wait().eq(4).all() and strided.eq(2).all()
    eventually(last.is_completed)
    assert work.is_success() and work.exception() is None
    assert work.result()[0] is plain and plain.eq(2).all()
    assert work.get_future().done()


def test_work_is_pending_until_the_other_rank_arrives(run):
    run(2, pending_work)


def dropped_work():
    rank, _ = start()
    release = held_back(rank, "go")
    sent, output = torch.full((1 << 20,), rank + 1.0), torch.zeros(1 << 20, 2).t()
    memory = StorageWeakRef(sent.untyped_storage())
    dist.all_gather_single(output, sent, async_op=True)
    del sent
    gc.collect()
    if rank == 0:
        assert not memory.expired()
        release()
    eventually(lambda: output[0].eq(1).all() and output[1].eq(2).all())
    dist.barrier()
    eventually(memory.expired)


def test_dropped_work_keeps_its_tensors_for_just_as_long_as_it_runs(run):
    run(2, dropped_work)


def between_compiled_graphs():
    rank, _ = start()

    @torch.compile(backend="eager")
    def step(own):
        doubled, received = own * 2, torch.empty(3, 2).t()
        work = dist.all_reduce(doubled, async_op=True)
        sending = dist.isend(own + 1, 1 - rank)
        dist.recv(received, 1 - rank)
        sending.wait()
        dist.barrier()
        work.wait()
        return work.get_future().wait()[0] + received

    assert step(torch.full((2, 3), rank + 1.0)).eq(9 - rank).all()


def test_calls_that_the_compiler_cannot_trace_run_between_its_graphs(run):
    run(2, between_compiled_graphs)


def collectives_in_callbacks():
    rank, _ = start()
    release = held_back(rank, "go")

    def again(done):
        future = dist.all_reduce(done.value()[0], async_op=True).get_future()
        return future.then(lambda inner: inner.value()).wait()

    chain = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again).then(again)
    release()
    assert chain.wait()[0].item() == 8


def test_a_callback_may_wait_for_another_future(run):
    run(2, collectives_in_callbacks)
