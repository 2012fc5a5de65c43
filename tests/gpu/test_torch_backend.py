"""The "ddp" backend on CUDA tensors, against results that each rank works out on the CPU."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ReduceOp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch_gpu_support import (
    ALL_LAYOUTS,
    GPU,
    assert_equal,
    keep_busy,
    never_waiting,
    run_cases,
    share_the_card,
)

import libddp.torch

pytestmark = pytest.mark.gpu

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
ORACLES = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
}
BITWISE = {
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}


def values_of(rank, count=37, dtype=torch.float32):
    """Small whole numbers, whose sums and products are exact in every dtype."""
    return torch.randint(8, (count,), generator=torch.Generator().manual_seed(rank)).to(dtype)


def all_values(group, count=37, dtype=torch.float32):
    return [values_of(rank, count, dtype) for rank in range(group.size())]


def own(group, count=37, dtype=torch.float32):
    return values_of(group.rank(), count, dtype).to(GPU)


def empty(count):
    return torch.full((count,), -1.0, device=GPU)


def orders_streams(group):
    return libddp.torch.communicator(group).device_transport != "staged"


def every_dtype_and_op(group):
    expected = []

    def reduce(dtype, op, result):
        tensor = own(group, dtype=dtype)
        dist.all_reduce(tensor, op, group)
        expected.append((tensor, result.to(dtype)))

    for dtype in FLOATS + INTEGERS:
        parts = all_values(group, dtype=dtype)
        for op, combine in (ORACLES | (BITWISE if dtype in INTEGERS else {})).items():
            reduce(dtype, op, functools.reduce(combine, parts))
        reduce(dtype, ReduceOp.AVG, sum(parts).double() / group.size())
    reduce(torch.bool, ReduceOp.SUM, sum(all_values(group)) > 0)
    reduce(torch.complex64, ReduceOp.SUM, sum(all_values(group)))
    reduce(torch.float32, dist._make_nccl_premul_sum(0.25), sum(all_values(group)) / 4)
    for tensor, result in expected:
        assert_equal(tensor, result)


def every_collective(group):
    rank, size, last = group.rank(), group.size(), group.size() - 1
    parts, wide = all_values(group), all_values(group, 5 * size)
    for async_op in False, True:

        def run(function, *arguments, async_op=async_op, **options):
            work = function(*arguments, group=group, async_op=async_op, **options)
            if async_op:
                work.wait()

        run(dist.broadcast, tensor := own(group), last)
        assert_equal(tensor, parts[last])
        run(dist.reduce, tensor := own(group), last)
        assert_equal(tensor, sum(parts) if rank == last else parts[rank])
        run(dist.all_gather_into_tensor, whole := empty(37 * size), own(group))
        assert_equal(whole, torch.cat(parts))
        run(dist.all_gather, blocks := [empty(r + 1) for r in range(size)], own(group, rank + 1))
        assert_equal(torch.cat(blocks), torch.cat([values_of(r, r + 1) for r in range(size)]))
        blocks = [empty(37) for _ in range(size)]
        run(dist.gather, own(group), blocks if rank == last else None, last)
        if rank == last:
            assert_equal(torch.cat(blocks), torch.cat(parts))
        run(dist.scatter, tensor := empty(37), blocks if rank == last else None, last)
        assert_equal(tensor, parts[rank])
        source = own(group, 5 * size)
        run(dist.reduce_scatter_tensor, tensor := empty(5), source)
        assert_equal(tensor, sum(wide).chunk(size)[rank])
        run(dist.reduce_scatter, tensor := empty(5), [part.clone() for part in source.chunk(size)])
        assert_equal(tensor, sum(wide).chunk(size)[rank])
        received = torch.cat([values.chunk(size)[rank] for values in wide])
        run(dist.all_to_all_single, tensor := empty(5 * size), source)
        assert_equal(tensor, received)
        run(dist.all_to_all, blocks := [empty(5) for _ in range(size)], list(source.chunk(size)))
        assert_equal(torch.cat(blocks), received)
        run(dist.all_reduce, strided := own(group, 74)[::2])
        assert_equal(strided, sum(all_values(group, 74))[::2])
        run(dist.all_reduce, empty(0))
        run(dist.barrier)


def other_forms(group):
    parts = all_values(group)
    dist.all_reduce(on_host := values_of(group.rank()), group=group)
    assert on_host.equal(sum(parts))
    dist.all_gather_object(objects := [None] * group.size(), group.rank(), group)
    assert objects == list(range(group.size()))
    tensors = [own(group), own(group)]
    with dist._coalescing_manager(group, GPU, async_ops=True) as manager:
        for tensor in tensors:
            dist.all_reduce(tensor, group=group)
    manager.wait()
    assert_equal(torch.cat(tensors), sum(parts).repeat(2))
    dist.all_reduce(sparse := own(group).to_sparse(), group=group)
    assert_equal(sparse.to_dense(), sum(parts))
    leaf = own(group).requires_grad_()
    torch.ops.libddp.all_gather(leaf, group.group_name).square().sum().backward()
    assert_equal(leaf.grad, 2 * group.size() * parts[group.rank()])
    functional = torch.distributed._functional_collectives
    assert_equal(functional.all_reduce(own(group), "sum", group) + 0, sum(parts))


def messages(group):
    if group.size() == 1:
        return
    rank, peer, large = group.rank(), 1 - group.rank(), 3 << 20
    for tag in 0, 5:
        for sender in 0, 1:
            if rank == sender:
                dist.send(own(group), peer, group, tag)
            else:
                strided = empty(74)[::2]
                assert dist.recv(strided, peer, group, tag) == peer
                assert_equal(strided, values_of(peer))
    # Both send first, and more than NCCL buffers, so only a group gets through.
    received = [empty(large), empty(37), empty(37)]
    sent = [own(group, large), own(group), own(group) + 1]
    ops = [dist.P2POp(dist.isend, tensor, peer, group) for tensor in sent[:2]]
    ops += [dist.P2POp(dist.irecv, tensor, peer, group) for tensor in received[:2]]
    works = dist.batch_isend_irecv(ops)
    works += [dist.isend(sent[2], peer, group, 7), dist.irecv(received[2], None, group, 7)]
    for work in works:
        work.wait()
    expected = [values_of(peer, large), values_of(peer), values_of(peer) + 1]
    assert_equal(torch.cat(received), torch.cat(expected))


def subgroups(group):
    last = group.size() - 1
    alone, again = dist.new_group([last]), dist.new_group()
    if group.rank() == last:
        dist.all_reduce(tensor := own(group), group=alone)
        assert_equal(tensor, values_of(last))
    dist.all_reduce(tensor := own(group), group=again)
    assert_equal(tensor, sum(all_values(group)))
    dist.destroy_process_group(again)


def side_streams_and_reused_memory(group):
    source, total = own(group, 1 << 16), sum(all_values(group, 1 << 16))
    producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    for finish in lambda work: work.wait(), lambda work: work.get_future().wait():
        with torch.cuda.stream(producer):
            keep_busy(0.1)
            out = torch.empty(source.numel() // group.size(), device=GPU)
            work = dist.reduce_scatter_tensor(out, source + 1, group=group, async_op=True)
            # These would get the memory of `source + 1`, if that had been freed.
            litter = [torch.full_like(source, torch.nan) for _ in range(4)]
        with torch.cuda.stream(consumer):
            finish(work)
            assert_equal(out + 0, (total + group.size()).chunk(group.size())[group.rank()])
        del litter


def the_host_goes_on(group):
    for is_warm in False, True:
        tensors = [own(group), own(group), own(group, 74)[::2]]
        with never_waiting(is_warm and orders_streams(group)):
            dist.all_reduce(tensors[0], group=group)
            future = dist.all_reduce(tensors[1], group=group, async_op=True).get_future()
            doubled = future.then(lambda done: done.value()[0] * 2).wait()
            dist.all_reduce(tensors[2], group=group, async_op=True).wait()
        assert_equal(tensors[0], sum(all_values(group)))
        assert_equal(doubled, 2 * sum(all_values(group)))
    busy = keep_busy(0.2)
    dist.barrier(group)
    assert busy.query()


def mlp():
    torch.manual_seed(0)
    layers = nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 4)
    return nn.Sequential(*layers).double()


BATCHES = torch.randn(4, 12, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def train(model, group=None, last_step_waits=True):
    batches = BATCHES if group is None else BATCHES.chunk(group.size(), 1)[group.rank()].to(GPU)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step, batch in enumerate(batches):
        with never_waiting(step == len(batches) - 1 and not last_step_waits):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
    return list(model.parameters())


def assert_trained(parameters, group, tolerance=1e-10):
    flat = torch.cat([parameter.detach().flatten() for parameter in parameters])
    expected = torch.cat([parameter.detach().flatten() for parameter in train(mlp())])
    torch.testing.assert_close(flat.cpu(), expected, rtol=0, atol=tolerance)
    dist.broadcast(first := flat.clone(), 0, group)
    assert_equal(flat, first)


def stock_ddp(group):
    for hook, options in [
        (None, {}),
        (None, {"find_unused_parameters": True, "gradient_as_bucket_view": True}),
        (libddp.torch.arena_hook, {}),
        (default_hooks.fp16_compress_hook, {}),
    ]:
        model = DistributedDataParallel(
            mlp().to(GPU), process_group=group, bucket_cap_mb=0.001, **options
        )
        if hook is not None:
            model.register_comm_hook(group, hook)
        waits = hook is not None or bool(options) or not orders_streams(group)
        tolerance = 1e-3 if hook is default_hooks.fp16_compress_hook else 1e-10
        assert_trained(train(model, group, waits), group, tolerance)


def fsdp2(group):
    model, mesh = mlp().to(GPU), DeviceMesh.from_group(group, "cuda")
    for part in model[0], model[2], model:
        fully_shard(part, mesh=mesh)
    assert_trained([parameter.full_tensor() for parameter in train(model, group)], group)


def refusals(group):
    with pytest.raises(dist.DistBackendError, match="on the host, but the call is for CUDA"):
        dist.all_gather_into_tensor(torch.empty(37 * group.size()), own(group), group)
    tensor = own(group)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        tensor.add_(0)
        with pytest.raises(dist.DistBackendError, match=r"(?i)captur"):
            dist.all_reduce(tensor, group=group)
    dist.all_reduce(tensor, group=group)
    assert_equal(tensor, sum(all_values(group)))


CASES = {
    "collectives": [every_dtype_and_op, every_collective, other_forms, refusals],
    "streams": [messages, subgroups, side_streams_and_reused_memory, the_host_goes_on],
    "training": [stock_ddp, fsdp2],
}


def run_job(transport, topic):
    share_the_card(transport)
    # A bound device is attached at once, and any other by its first collective.
    dist.init_process_group("ddp", device_id=GPU if topic == "streams" else None)
    unused = [dist.group.WORLD]

    def connect():
        group = unused.pop() if unused else dist.new_group()
        comm = libddp.torch.communicator(group)
        if comm.size > 1:
            assert comm.device_transport == (transport if topic == "streams" else None)
        return group, comm

    run_cases(CASES[topic], connect)
    dist.destroy_process_group()


@pytest.mark.parametrize("topic", CASES)
@pytest.mark.parametrize(("size", "transport"), ALL_LAYOUTS)
def test_the_backend(run_ranks, size, transport, topic):
    run_ranks(size, run_job, transport, topic)
