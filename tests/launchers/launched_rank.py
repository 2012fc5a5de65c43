"""What the launchers start: `launched_rank.py SCENARIO FOLDER [ARGUMENT...]`.

Each process writes what it saw to a file of its own in the folder.
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np

import libddp

FOLDER = Path(sys.argv[2])


def report(**facts):
    (FOLDER / f"{os.getpid()}.json").write_text(json.dumps({"pid": os.getpid(), **facts}))


def launcher_variables():
    telling = ("RANK", "PROCID", "STEP_ID", "RESTART_COUNT")
    return {name: text for name, text in os.environ.items() if name.endswith(telling)}


def describe(comm):
    pids = np.zeros(comm.size, np.int64)
    comm.allgather(np.array([os.getpid()], np.int64), pids)
    return {"rank": comm.rank, "pids": pids.tolist(), "parent": os.getppid()}


def plain():
    """Several communicators in turn, while the first stays open."""
    try:
        with libddp.Communicator() as first:
            facts = describe(first)
            for _ in range(3):
                with libddp.Communicator() as later:
                    assert describe(later) == facts
    except libddp.Error as error:
        facts = {"error": type(error).__name__, "message": str(error)}
    report(**facts, environment=launcher_variables())


def crossed(rank_variable, early_rank):
    """For two jobs at once: one's rank 0 and the other's rank 1 come well before the rest."""
    if os.environ[rank_variable] == early_rank:
        (FOLDER / f"early-{early_rank}").touch()
    else:
        while len(list(FOLDER.glob("early-*"))) < 2:
            time.sleep(0.01)
        time.sleep(0.2)
    plain()


def beside_torch():
    import torch
    import torch.distributed as dist

    with libddp.Communicator() as before:
        dist.init_process_group("gloo")
        with libddp.Communicator() as after:
            facts = describe(after)
        assert describe(before) == facts

    pids = [None] * dist.get_world_size()
    dist.all_gather_object(pids, os.getpid())
    assert (dist.get_rank(), pids) == (facts["rank"], facts["pids"])

    store = dist.distributed_c10d._get_default_store()
    for turn in range(4):  # each finds the previous one's entry
        rank = (facts["rank"] + turn) % len(pids)
        with libddp.Communicator(store=store, rank=rank, size=len(pids)) as stored:
            assert describe(stored)["pids"] == np.roll(pids, turn).tolist()

    total = torch.ones(1)
    dist.all_reduce(total)
    assert total.item() == len(pids)
    dist.destroy_process_group()
    report(**facts, environment=launcher_variables())


def restarted():
    """The first generation fails while its rank 0 is waiting in a second create."""
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        with libddp.Communicator() as comm:
            comm.barrier()
            if comm.rank == 1:
                sys.exit(3)
        libddp.Communicator()
    plain()


def spawned_rank(rank, size, port):
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=port)
    with libddp.Communicator(rank=rank, size=size) as comm:
        report(**describe(comm), environment={"RANK": str(rank)})


def spawn(size, port):
    import multiprocessing

    context = multiprocessing.get_context("spawn")
    ranks = [
        context.Process(target=spawned_rank, args=(rank, int(size), port))
        for rank in range(int(size))
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()


if __name__ == "__main__":
    scenarios = (plain, crossed, beside_torch, restarted, spawn)
    {scenario.__name__: scenario for scenario in scenarios}[sys.argv[1]](*sys.argv[3:])
