"""The other ways to call a collective, and the other kinds of tensor."""

import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from backend_support import communicator, start
from shared_support import eventually
from torch.distributed import ReduceOp


def objects():
    rank, size = start()
    things = [{"rank": r, "text": "x" * 1000 * r} for r in range(size)]
    gathered = [None] * size
    dist.all_gather_object(gathered, things[rank])
    assert gathered == things
    gathered = [None] * size if rank == 1 else None
    dist.gather_object(things[rank], gathered, dst=1)
    assert gathered == (things if rank == 1 else None)
    box = [None]
    dist.scatter_object_list(box, things if rank == 2 else None, src=2)
    assert box == [things[rank]]
    dist.broadcast_object_list(box, src=1)
    assert box == [things[1]]
    if rank == 2:
        dist.send_object_list([things[2]], dst=0)
    elif rank == 0:
        assert dist.recv_object_list(box, src=2) == 2
        assert box == [things[2]]


def test_objects(run):
    run(3, objects)


def functional_forms():
    rank, _ = start()
    group, own = dist.group.WORLD, torch.arange(4.0) + 10 * rank

    def check(own):
        return [
            functional.all_reduce(own, "avg", group) + 0,
            functional.all_gather_single(own, 0, group) + 0,
            functional.reduce_scatter_single(own, "sum", 0, group) + 0,
            functional.broadcast(own, 1, group) + 0,
            functional.all_to_all_single(own, None, None, group) + 0,
            functional.all_reduce_coalesced([own, -own], "max", group)[1] + 0,
            functional.all_gather_single_coalesced([own, own[:1]], group)[1] + 0,
            functional.reduce_scatter_single_coalesced([own, -own], "min", [0, 0], group)[1] + 0,
        ]

    expected = [
        [5, 6, 7, 8],
        [0, 1, 2, 3, 10, 11, 12, 13],
        [[10, 12], [14, 16]][rank],
        [10, 11, 12, 13],
        [[0, 1, 10, 11], [2, 3, 12, 13]][rank],
        [0, -1, -2, -3],
        [0, 10],
        [[-10, -11], [-12, -13]][rank],
    ]
    assert [found.tolist() for found in check(own)] == expected
    compiled = torch.compile(check, backend="aot_eager", fullgraph=True)
    assert [found.tolist() for found in compiled(own)] == expected

    # The result of a functional collective is a wrapper with no memory of its own.
    wrapper = functional.all_reduce(own, "sum", group)
    dist.all_reduce(wrapper)
    assert wrapper.tolist() == [20, 24, 28, 32]


def test_functional_collectives_eager_and_compiled(run):
    run(2, functional_forms)


def coalescing():
    rank, _ = start()
    tensors = [torch.full((count,), rank + 1.0) for count in range(1, 50)]
    before = communicator().counters().operations
    with dist._coalescing_manager(async_ops=True) as manager:
        for tensor in tensors:
            dist.all_reduce(tensor)
    manager.wait()
    assert all(tensor.eq(3).all() for tensor in tensors)
    assert communicator().counters().operations == before + 1

    received = torch.zeros(1 << 20)
    with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
        dist.isend(torch.full((1 << 20,), rank + 1.0), 1 - rank)
        dist.irecv(received, 1 - rank)
    [work] = manager.works
    work.get_future().wait()
    assert received.eq(2 - rank).all()


def test_coalesced_calls_travel_as_one(run):
    run(2, coalescing)


def methods_of_the_group():
    rank, _ = start()
    group, minute = dist.group.WORLD, timedelta(minutes=1)

    def after(call):
        own, pair = torch.tensor([rank + 1.0]), torch.zeros(2)
        work = call(own, pair)
        eventually(work.is_completed)
        return own.item(), pair.tolist()

    assert after(lambda own, _: group.allreduce(own))[0] == 3
    assert after(lambda own, _: group.allreduce([own]))[0] == 3
    assert after(lambda own, _: group.allreduce([own], ReduceOp.MAX))[0] == 2
    assert after(lambda own, _: group.allreduce(own, op=ReduceOp.MIN, timeout=minute))[0] == 1
    assert after(lambda own, _: group.allreduce_coalesced([own]))[0] == 3
    assert after(lambda own, _: group.broadcast(own, root=1))[0] == 2
    assert after(lambda own, _: group.reduce(own, 0))[0] == [3, 2][rank]
    assert after(lambda own, pair: group.allgather(list(pair.split(1)), own))[1] == [1, 2]
    assert after(lambda own, pair: group._allgather_base(pair, own))[1] == [1, 2]
    assert after(lambda own, pair: group.gather_single(pair, own))[1] == [[1, 2], [0, 0]][rank]
    assert after(lambda own, pair: group.alltoall_base(pair, own.repeat(2), [], []))[1] == [1, 2]
    assert group.barrier().wait()
    assert group.barrier(timeout=minute).wait()

    # The dispatcher reaches the Backend, past the group's own methods.
    own = torch.ones(2)
    torch.ops.c10d.broadcast_([own.mul_(rank)], group.boxed(), 1, 0, False, -1)
    assert own.tolist() == [1, 1]
    assert group.name() == dist.get_backend() == "ddp"


def test_short_forms_and_old_names(run):
    run(2, methods_of_the_group)


def messages():
    rank, size = start()
    box = torch.zeros(2, dtype=torch.int64)
    if rank == 0:
        sources = [(dist.recv(box), box[0].item()) for _ in range(1, size)]
        assert sorted(sources) == [(1, 1), (2, 2)]
    else:
        dist.send(torch.tensor([rank, 0]), 0)
    if rank == 1:
        works = [dist.isend(torch.tensor([tag, tag]), 2, tag=tag) for tag in (5, 6)]
        assert all(work.wait() for work in works)
    elif rank == 2:
        for tag in 6, 5:
            work = dist.irecv(box, tag=tag)
            work.wait()
            assert box.tolist() == [tag, tag]
            assert work.source_rank() == 1


def test_messages_from_any_rank_and_by_tag(run):
    run(3, messages)


def unusual_tensors():
    rank, _ = start()
    for dtype in torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.complex128:
        own, whole = torch.tensor([rank + 1, 2]).to(dtype), torch.zeros(4, dtype=dtype)
        dist.all_gather_single(whole, own)
        dist.all_reduce(own)
        assert whole.to(torch.complex64).tolist() == [1, 2, 2, 2]
        assert own.to(torch.complex64).tolist() == [3, 4]

    own = torch.tensor([7 * rank + 2, -7 * rank - 2])
    dist.all_reduce(own, ReduceOp.AVG)
    assert own.tolist() == [5, -5]
    own = torch.ones(2, dtype=torch.bfloat16)
    dist.all_reduce(own, ReduceOp.PREMUL_SUM(torch.tensor([rank + 2.0])))
    assert own.tolist() == [5, 5]

    lazy = torch.tensor([1 + 2j]).conj() if rank else torch.tensor([1 + 5j])
    dist.reduce(lazy, 1)
    assert lazy.item() == [1 + 5j, 2 + 3j][rank]
    negated = torch.tensor([1 + 2j]).conj().imag if rank else torch.tensor([5.0])
    dist.all_reduce(negated)
    assert negated.item() == 3

    expanded = torch.tensor([rank + 1.0]).expand(3)
    dist.all_reduce(expanded)
    assert expanded.tolist() == [3, 3, 3]

    weight = torch.nn.Parameter(torch.full((2, 3), rank + 1.0).t())
    loss = weight.square().sum()
    dist.broadcast(weight, 1)
    loss.backward()  # would raise if the version had moved
    assert weight.eq(2).all()

    with torch.inference_mode():
        frozen = torch.ones(3, 2).t()
        work = dist.all_reduce(frozen, async_op=True)
    work.wait()
    assert frozen.eq(2).all()

    scalar = torch.tensor(1.0) if rank else torch.ones(1, 1)
    dist.all_reduce(scalar)
    assert scalar.item() == 2


def test_unusual_tensors(run):
    run(2, unusual_tensors)


def shared_memory_between_arguments():
    rank, _ = start()
    for index in rank, 1 - rank:
        whole = torch.zeros(2, 50_000)
        whole[index] = rank + 1
        dist.all_gather_single(whole, whole[index])
        assert whole.mean(1).tolist() == [1, 2]
        whole[index] = rank + 3
        dist.all_gather(list(whole), whole[index])
        assert whole.mean(1).tolist() == [3, 4]
        dist.reduce_scatter_single(whole[index], whole)
        assert whole[index].eq([6, 8][rank]).all()
        whole = torch.tensor([[1.0], [2.0]]) + rank
        dist.reduce_scatter(whole[index], list(whole))
        assert whole[index].item() == [3, 5][rank]
    whole = torch.tensor([1.0, 2.0]) + 10 * rank
    dist.all_to_all_single(whole, whole, *([[1, 1], [1, 1]] if rank else []))
    assert whole.tolist() == [[1, 11], [2, 12]][rank]
    dist.all_to_all(list(whole.split(1)), list(whole.split(1)))
    assert whole.tolist() == [1 + 10 * rank, 2 + 10 * rank]


def test_inputs_may_share_memory_with_outputs(run):
    run(2, shared_memory_between_arguments)


def sparse_tensors():
    warnings.simplefilter("ignore", UserWarning)
    rank, size = start()
    gloo = dist.new_group(backend="gloo")

    def part(rank):
        """Not coalesced, and empty on rank 1."""
        rows = [[0, 3, 0], [], [3, 4]][rank]
        values = torch.arange(2.0 * len(rows)).view(-1, 2) + rank
        return torch.sparse_coo_tensor(torch.tensor([rows], dtype=torch.int64), values, (5, 2))

    dense = [part(r).to_dense() for r in range(size)]
    ours, theirs = part(rank), part(rank)
    [result] = dist.all_reduce(ours, async_op=True).get_future().wait()
    dist.all_reduce(theirs, group=gloo)
    assert result.is_sparse and torch.equal(result.to_dense(), sum(dense))
    assert torch.equal(ours.indices(), theirs.indices())
    assert torch.equal(ours.values(), theirs.values())

    own = part(rank)
    dist.reduce(own, 1, ReduceOp.AVG)
    assert torch.equal(own.to_dense(), sum(dense) / size if rank == 1 else dense[rank])
    own = part(rank)
    dist.broadcast(own, 2)
    assert torch.equal(own.to_dense(), dense[2])
    outputs = [part(0) for _ in range(size)]
    dist.all_gather(outputs, part(rank))
    assert all(map(torch.equal, [output.to_dense() for output in outputs], dense))

    with pytest.raises(dist.DistBackendError, match="MAX is not defined for a sparse"):
        dist.all_reduce(part(rank), ReduceOp.MAX)
    with pytest.raises(dist.DistBackendError, match=r"sparse_csr tensor. Pass tensor.to_dense"):
        dist.all_reduce(dense[0].to_sparse_csr())


def test_sparse_tensors(run):
    run(3, sparse_tensors)
