"""Errors reach every rank, with libddp's message."""

import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from backend_support import batch, mlp, start
from shared_support import eventually
from torch.distributed import DistBackendError, ReduceOp
from torch.distributed.distributed_c10d import _abort_process_group
from torch.nn.parallel import DistributedDataParallel

SHORT = timedelta(seconds=0.3)


def start_with_file(folder, **options):
    """This store outlives any rank."""
    place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    start(init_method=f"file://{folder}/store", **place, **options)
    return place["rank"]


def meet(folder, name):
    (folder / f"{name}{os.environ['RANK']}").touch()
    eventually(lambda: len(list(folder.glob(f"{name}?"))) == int(os.environ["WORLD_SIZE"]))


def killed_rank(folder):
    rank = start_with_file(folder)
    for_future, for_ddp = dist.new_group(), dist.new_group()
    loss = (model := DistributedDataParallel(mlp(), process_group=for_ddp))(batch(0)).sum()
    if rank == 0:
        meet(folder, "ready")
        (folder / "death").write_text(str(time.monotonic()))
        os.kill(os.getpid(), signal.SIGKILL)
    work = dist.all_reduce(torch.ones(1), group=for_future, async_op=True)
    future = work.get_future()
    meet(folder, "ready")
    with pytest.raises(DistBackendError, match=r"rank 0 \(.*\) has exited or was killed"):
        dist.all_reduce(torch.ones(1))
    delay = time.monotonic() - float((folder / "death").read_text())
    with pytest.raises(RuntimeError, match="has exited or was killed"):
        future.wait()
    assert work.is_completed() and isinstance(work.exception(), DistBackendError)
    with pytest.raises(RuntimeError, match="has exited or was killed"):
        loss.backward()
    del model
    dist.destroy_process_group()
    return delay


def test_a_killed_rank_raises_on_the_others_within_a_second(run, tmp_path):
    assert max(run(3, killed_rank, tmp_path, killed=[0])[1:]) < 1


def mismatches():
    rank, size = start()
    calls = [
        dist.all_reduce,
        lambda own, group: dist.all_reduce(own, group=group, async_op=True).wait(),
        lambda own, group: dist.reduce(own, 0, group=group),
        lambda own, group: dist.broadcast(own, 0, group=group),
        lambda own, group: dist.all_gather([own.clone() for _ in range(size)], own, group),
        lambda own, group: dist.all_gather_single(own.repeat(size, 1), own, group),
        lambda own, group: dist.reduce_scatter_single(own.chunk(size)[0].clone(), own, group=group),
        lambda own, group: dist.gather(
            own, [own.clone() for _ in range(size) if rank == 0], group=group
        ),
        lambda own, group: group.allreduce_coalesced([torch.ones(2), own]).wait(),
    ]
    for call in calls:
        for odd in torch.ones(6, 3), torch.ones(3, 7), torch.ones(3, 6).double():
            with pytest.raises(DistBackendError) as caught:
                call(odd if rank == 1 else torch.ones(3, 6), group=dist.new_group())
            assert "float32 [3, 6]" in str(caught.value)
            assert f"{str(odd.dtype)[6:]} {list(odd.shape)}" in str(caught.value)

    with pytest.raises(DistBackendError, match=r"called barrier.*same order"):
        dist.barrier() if rank == 0 else dist.all_reduce(torch.ones(1))
    dist.barrier(dist.new_group())


def test_mismatches_raise_on_all_ranks_with_both_shapes(run):
    run(3, mismatches)


def nobody_comes():
    with pytest.raises(DistBackendError, match=r"rank 1\b"):
        start(store=dist.HashStore(), rank=0, world_size=2, timeout=SHORT)
    assert not dist.is_initialized()


def test_joining_names_the_missing_rank(run):
    run(1, nobody_comes)


def bad_arguments():
    rank, _ = start()
    own = torch.ones(4)
    for call, message in [
        (lambda: dist.all_reduce(own, ReduceOp.BAND), "BAND is not defined for torch.float32"),
        (lambda: dist.all_reduce(own.bool(), ReduceOp.AVG), "AVG is not defined for torch.bool"),
        (lambda: dist.all_reduce(own.to("meta")), "CPU and CUDA tensors, and this one is on meta"),
        (lambda: dist.broadcast(own, 2), "root 2 is not a rank"),
        (lambda: dist.all_gather([own], own), "one for each of the 2 ranks"),
        (lambda: dist.all_gather([own[:1], own[1:]], own), r"is float32 \[4\], but entry"),
        (lambda: dist.all_gather_single(torch.ones(7), own), r"\[7\] and the other float32 \[4\]"),
        (lambda: dist.all_to_all_single(own, own, [1, 1], [2, 2]), r"\[1, 1\] do not divide"),
        (lambda: dist.group.WORLD.allreduce([own, own]), "coalesced form"),
        (lambda: dist.isend(own, 2), "dest is 2"),
    ]:
        with pytest.raises(DistBackendError, match=message):
            call()
    dist.all_reduce(own)
    assert own.eq(2).all()
    with pytest.raises(DistBackendError, match="this one is on meta"):
        dist.all_reduce(own.to("meta") if rank else own)


def test_a_bad_argument_harms_nothing_unless_only_some_ranks_pass_it(run):
    run(2, bad_arguments)


def timeouts(folder):
    rank = start_with_file(folder)
    made_short, set_short, monitored = (
        dist.new_group(timeout=SHORT),
        dist.new_group(),
        dist.new_group(),
    )
    for_message = dist.new_group(timeout=SHORT)
    dist.set_timeout(SHORT, set_short)
    dist.monitored_barrier(monitored)
    if rank == 0:
        for call in [
            lambda: dist.all_reduce(torch.ones(1), group=made_short),
            lambda: dist.all_reduce(torch.ones(1), group=set_short),
            lambda: dist.monitored_barrier(monitored, SHORT, wait_all_ranks=True),
            lambda: dist.barrier(timeout=SHORT),
        ]:
            with pytest.raises(DistBackendError, match=r"ranks 1.*2.*not arrived within 0\.3 s"):
                call()
        with pytest.raises(DistBackendError, match=r"rank 2.*within 0\.3 s"):
            dist.recv(torch.ones(1), 2, for_message)
        assert dist.get_backend_impl().get_error().name == "TIMEOUT"
    meet(folder, "done")


def test_timeouts_name_the_late_ranks(run, tmp_path):
    run(3, timeouts, tmp_path)


def timeout_from_the_environment(folder):
    rank = start_with_file(folder)
    os.environ["LIBDDP_TIMEOUT"] = "0.2"
    unnamed, named = dist.new_group(), dist.new_group(timeout=SHORT)
    if rank == 0:
        for group, seconds in (unnamed, "0.2"), (named, "0.3"):
            with pytest.raises(DistBackendError, match=f"within {seconds} s"):
                dist.barrier(group)
    meet(folder, "done")


def test_libddp_timeout_replaces_only_torchs_default(run, tmp_path):
    run(2, timeout_from_the_environment, tmp_path)


def abort(folder):
    lasting, rank = dist.FileStore(str(folder / "store"), 2), int(os.environ["RANK"])
    start(store=lasting, rank=rank, world_size=2)
    group = dist.new_group()
    work = dist.irecv(torch.ones(1), 1 - rank, group)
    meet(folder, "ready")
    if rank == 1:
        _abort_process_group()
    for call in work.wait, lambda: group.barrier().wait():
        with pytest.raises(DistBackendError, match=r"rank 1.*process group was aborted"):
            call()
    if rank == 0:
        dist.destroy_process_group()
    start(store=lasting, rank=rank, world_size=2)
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total.item() == 2


def test_abort_reaches_the_others_and_the_job_can_start_again(run, tmp_path):
    run(2, abort, tmp_path)
