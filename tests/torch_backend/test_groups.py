"""Joining, making groups, leaving, and joining again."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from backend_support import assert_close, communicator, mlp, share, start, store, train
from shared_support import eventually
from torch.distributed.device_mesh import init_device_mesh


def ranks_in(group=None):
    found = torch.zeros(dist.get_world_size(group), dtype=torch.int64)
    dist.all_gather_single(found, torch.tensor([dist.get_rank()]), group)
    return found.tolist()


def descriptors_and_threads():
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))


def torch_version():
    return tuple(map(int, torch.__version__.split(".")[:2]))


def test_the_releases_are_neighbours(run, torch_folders):
    [found] = run(1, torch_version)
    assert (found < torch_version()) if torch_folders else (found == torch_version())


def join(method, folder):
    assert "libddp" not in sys.modules
    place = {"rank": int(os.environ["RANK"]), "world_size": 3}
    url = {
        "env": "env://",
        "tcp": f"tcp://127.0.0.1:{os.environ['MASTER_PORT']}",
        "file": f"file://{folder}/store",
    }[method]
    if method != "env":
        for name in "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT":
            del os.environ[name]
    start(init_method=url, **place)
    assert ranks_in() == [0, 1, 2]
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("method", ["env", "tcp", "file"])
def test_the_name_alone_joins_through_any_store(run, method, tmp_path):
    run(3, join, method, tmp_path, env={"LIBDDP_JOB": None})


def import_registers():
    assert "ddp" not in dist.Backend.backend_list
    import libddp.torch  # noqa: F401

    assert "ddp" in dist.Backend.backend_list
    assert dist.get_default_backend_for_device("cpu") == "gloo"


def test_an_import_registers_the_backend_too(run):
    run(1, import_registers)


def join_again(path):
    """The store keeps its keys, as torchrun's does."""
    lasting, rank, left_over = dist.FileStore(str(path), 2), int(os.environ["RANK"]), []
    for _ in range(4):
        start(store=lasting, rank=rank, world_size=2)
        assert ranks_in(dist.new_group([1, 0], sort_ranks=False)) == [1, 0]
        dist.destroy_process_group()
        left_over.append(descriptors_and_threads())
    assert left_over[-1] <= left_over[0]


def test_destroy_and_init_again_leak_nothing(run, tmp_path):
    run(2, join_again, tmp_path / "store")


def subgroups():
    rank, _ = start()
    dist.barrier()
    before = descriptors_and_threads()
    for members in [0, 2], [1, 2, 3], [3], [0, 2]:
        group = dist.new_group(members)
        if rank in members:
            assert ranks_in(group) == members
            dist.destroy_process_group(group)
    half, _ = dist.new_subgroups(2)
    assert ranks_in(half) == [rank // 2 * 2, rank // 2 * 2 + 1]

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("across", "within"))
    assert ranks_in(mesh.get_group("across")) == [rank % 2, rank % 2 + 2]
    assert dist.get_backend(mesh.get_group("within")) == "ddp"

    three = dist.split_group(split_ranks=[[3, 1, 2]])
    if rank != 0:
        assert ranks_in(three) == [3, 1, 2]
        two = dist.split_group(three, [[0, 2], [1]])
        assert ranks_in(two) == ([1] if rank == 1 else [3, 2])
    assert descriptors_and_threads() == before


def test_groups_meshes_and_splits_add_no_thread_or_descriptor(run):
    run(4, subgroups)


def members_only(path):
    rank, _ = start(init_method=f"file://{path}", rank=int(os.environ["RANK"]), world_size=3)
    pids = [None] * 3
    dist.all_gather_object(pids, os.getpid())
    if rank != 0:
        eventually(lambda: ") Z " in Path(f"/proc/{pids[0]}/stat").read_text())
        assert ranks_in(dist.new_group([1, 2], use_local_synchronization=True)) == [1, 2]


def test_a_group_needs_only_its_members(run, tmp_path):
    run(3, members_only, tmp_path / "store")


def beside_gloo():
    rank, _ = start("gloo")
    group = dist.new_group([1, 2], backend="ddp")
    if rank != 0:
        assert ranks_in(group) == [1, 2]
        assert communicator(group).counters().operations == 1
    assert ranks_in() == [0, 1, 2]


def test_one_group_of_a_gloo_program(run):
    run(3, beside_gloo)


def one_device_of_several():
    rank, _ = start("cpu:ddp,cuda:gloo")
    world = dist.group.WORLD
    assert world._get_backend(torch.device("cuda")).name() == "gloo"
    assert ranks_in() == ranks_in(dist.new_group()) == [0, 1]
    assert communicator().counters().operations == 1
    own = torch.tensor([rank + 1.0])
    assert dist.all_reduce(own, async_op=True).get_future().wait()[0].item() == 3
    (dist.send if rank else dist.recv)(own.mul_(rank), 1 - rank)
    assert own.item() == 3
    dist.monitored_barrier(timeout=timedelta(minutes=1))
    dist.destroy_process_group()


def test_other_devices_keep_their_backends(run):
    run(2, one_device_of_several)


def less_usual_options():
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    start(device_id=torch.device("cpu", 0))
    group = dist.new_group([1])
    if dist.get_rank() == 1:
        assert ranks_in(group) == [1]
    else:
        with pytest.raises(TypeError, match="a process group that this rank is in"):
            communicator(group)
    model = train(torch.nn.parallel.DistributedDataParallel(mlp()), share)
    assert_close(model.module.state_dict(), train(mlp()).state_dict())


def test_a_bound_device_and_torchs_debug_level(run):
    run(2, less_usual_options)


def leave_work_behind():
    rank, _ = start()
    own = torch.ones(1 << 20)
    if rank == 0:
        dist.all_reduce(own, async_op=True)
        store().set("leaving", "")
    else:
        store().wait(["leaving"])
        dist.all_reduce(own)
    dist.destroy_process_group()
    assert own.eq(2).all()


def test_destroy_lets_a_collective_that_nobody_waits_for_finish(run):
    run(2, leave_work_behind)
