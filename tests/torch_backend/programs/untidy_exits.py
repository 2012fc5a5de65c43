"""Forks pairs of ranks that end with things left open. Prints each ending and its exit codes.

A forked rank goes through the interpreter's whole teardown, but need not import torch again.
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional


def group_not_destroyed(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    model(torch.ones(2)).sum().backward()
    return model, dist.new_group()


def receive_never_matched(rank):
    work = dist.irecv(torch.ones(3, 2).t(), 1 - rank)
    return work.get_future().then(lambda done: done.value())


def collective_never_matched(rank):
    store = dist.group.WORLD.get_group_store()
    if rank == 0:
        dist.all_reduce(torch.ones(1 << 20), async_op=True).get_future().then(lambda _: None)
        unwaited = functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD)
        store.set("submitted", "")
        return unwaited
    store.wait(["submitted"])


def collectives_in_flight(rank):
    works = [dist.all_reduce(torch.ones(1 << 20), async_op=True) for _ in range(20)]
    return [work.get_future() for work in works] if rank else works[-1].wait()


def fork_rank(ending, rank):
    pid = os.fork()
    if pid == 0:
        url = f"file://{sys.argv[1]}/{ending.__name__}"
        dist.init_process_group("ddp", url, rank=rank, world_size=2)
        dist.barrier()
        globals()["kept"] = ending(rank)
        sys.exit(0)
    return pid


for ending in (
    group_not_destroyed,
    receive_never_matched,
    collective_never_matched,
    collectives_in_flight,
):
    pids = [fork_rank(ending, rank) for rank in range(2)]
    codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
    print(ending.__name__, *codes, flush=True)
