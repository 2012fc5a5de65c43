"""Each kind of model parallelism trains what one process would."""

import contextlib
import io
import re
import runpy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from backend_support import (
    ROOT,
    assert_close,
    communicator,
    mlp,
    run_python,
    share,
    start,
    train,
)
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel


def assert_example_matches_one_process(path, output):
    example = runpy.run_path(path)
    model, expected = example["make_model"](), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for data in map(example["make_batch"], range(example["STEPS"])):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(data), data)
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    found = [float(text) for text in re.findall(r"loss ([\d.]+)", output)]
    assert found == pytest.approx(expected, abs=1e-5)


def run_example(path):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(path, run_name="__main__")
    if output.getvalue():
        assert_example_matches_one_process(path, output.getvalue())
    return bool(output.getvalue())


@pytest.mark.parametrize("name", ["fsdp2", "tensor_parallel", "torch_pipelining"])
def test_the_examples_match_one_process(run, name):
    assert sum(run(2, run_example, str(ROOT / "examples" / f"{name}.py"))) == 1


@pytest.mark.slow
def test_an_example_under_torchrun():
    path = str(ROOT / "examples" / "fsdp2.py")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    output, _ = run_python(*torchrun, path)
    assert_example_matches_one_process(path, output)


def shard(model, mesh):
    for module in *model[::2], model:
        fully_shard(module, mesh=mesh)
    return model


def whole(model):
    return {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}


def fsdp(shape):
    _, size = start()
    names = ("replicate", "shard")[-len(shape) :]
    mesh, expected = init_device_mesh("cpu", shape, mesh_dim_names=names), train(mlp()).state_dict()
    assert_close(whole(train(shard(mlp(), mesh), share)), expected)

    # FSDP2 then asks for PREMUL_SUM.
    model = shard(mlp(), mesh)
    for module in model[::2]:
        module.set_gradient_divide_factor(2 * size)
    doubled = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    assert_close(whole(train(model, share, doubled)), expected)


@pytest.mark.parametrize("shape", [(3,), (2, 2)], ids=["uneven shards", "hybrid"])
def test_fsdp2(run, shape):
    run(torch.Size(shape).numel(), fsdp, shape)


def fsdp_in_the_arena():
    _, size = start()
    mesh, written = init_device_mesh("cpu", (size,)), {}
    for in_arena in False, True:
        model = shard(torch.nn.Sequential(*mlp()[:4], torch.nn.Linear(8, 9000)).double(), mesh)
        for module in model[::2]:
            module.set_allocate_memory_from_process_group_for_comm(in_arena)
        before = communicator(mesh.get_group()).counters().bytes_written
        train(model, share)
        written[in_arena] = communicator(mesh.get_group()).counters().bytes_written - before
        oracle = torch.nn.Sequential(*mlp()[:4], torch.nn.Linear(8, 9000)).double()
        assert_close(whole(model), train(oracle).state_dict())
    assert written[True] < 0.8 * written[False]

    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    options = {"dtype": torch.float32, "device": torch.device("cpu")}
    view = backend.allocate_tensor(3 << 20, **options)[5:]
    address = view.untyped_storage().data_ptr()
    other = backend.allocate_tensor(3 << 20, **options)
    assert other.data_ptr() != address
    del view
    assert backend.allocate_tensor(3 << 20, **options).data_ptr() == address


def test_fsdp2_allocates_from_the_arena_and_saves_a_copy(run):
    run(2, fsdp_in_the_arena)


def both_ways():
    start()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = shard(parallelize_module(mlp(), mesh["tensor"], plan), mesh["data"])
    train(model, lambda data: data.chunk(2)[mesh["data"].get_local_rank()])
    assert_close(whole(model), train(mlp()).state_dict())


def test_tensor_parallel_inside_fsdp2(run):
    run(4, both_ways)


def zero():
    rank, _ = start()
    model, oracle = DistributedDataParallel(mlp()), mlp()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    plain = torch.optim.Adam(oracle.parameters(), lr=0.01)
    train(model, share, optimizer)
    assert_close(model.module.state_dict(), train(oracle, optimizer=plain).state_dict())
    optimizer.consolidate_state_dict()
    if rank == 0:
        assert_close(optimizer.state_dict()["state"], plain.state_dict()["state"])


def test_zero_redundancy_optimizer(run):
    run(3, zero)


def sharded_with_adam(seed):
    model = shard(mlp(seed), init_device_mesh("cpu", (start()[1],)))
    return model, torch.optim.Adam(model.parameters(), lr=0.01)


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def save(folder):
    model, optimizer = sharded_with_adam(0)
    train(model, share, optimizer, range(2))
    checkpoint.save(state_of(model, optimizer), checkpoint_id=folder / "blocking")
    checkpoint.async_save(state_of(model, optimizer), checkpoint_id=folder / "async").result()


def resume(folder):
    model, optimizer = sharded_with_adam(1)
    oracle = mlp()
    train(oracle, optimizer=torch.optim.Adam(oracle.parameters(), lr=0.01))
    for name in "blocking", "async":
        state = state_of(model, optimizer)
        checkpoint.load(state, checkpoint_id=folder / name)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        assert_close(whole(train(model, share, optimizer, range(2, 4))), oracle.state_dict())


def test_a_checkpoint_of_two_ranks_resumes_on_three(run, tmp_path):
    run(2, save, tmp_path)
    run(3, resume, tmp_path)
