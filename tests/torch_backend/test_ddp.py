"""Stock DistributedDataParallel trains what one process would, with and without the arena hook."""

import time

import pytest
import torch
import torch.distributed as dist
from backend_support import assert_close, batch, communicator, mlp, share, start, train
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from libddp.torch import arena_hook

MANY_BUCKETS = {"bucket_cap_mb": 1e-4}
SET_UPS = [("ddp", False), ("ddp", True), ("gloo", True)]


def wrap(model, hooked, **options):
    wrapped = DistributedDataParallel(model, **MANY_BUCKETS | options)
    if hooked:
        wrapped.register_comm_hook(None, arena_hook)
    return wrapped


def assert_same_model(wrapped, oracle):
    assert_close(wrapped.module.state_dict(), oracle.state_dict())


class Branches(nn.Module):
    """Rank 0's samples take a branch of their own, and one layer is never used."""

    def __init__(self):
        super().__init__()
        self.trunk, self.branch, self.idle = mlp(), mlp(1), mlp(2)

    def forward(self, samples):
        data, is_first = samples
        result = self.trunk(data)
        return result + self.branch(data) * is_first if is_first.any() else result


class Embeddings(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.head = mlp()
        self.table = nn.Embedding(20, 6, sparse=sparse).double()

    def forward(self, data):
        return self.head(self.table(data[:, 0].abs().mul(5).long()))


def accumulate(wrapped):
    oracle = mlp()
    with wrapped.no_sync():
        before = communicator().counters().operations
        wrapped(share(batch(0))).square().mean().backward()
        assert communicator().counters().operations == before
    wrapped(share(batch(1))).square().mean().backward()
    for step in range(2):
        oracle(batch(step)).square().mean().backward()
    assert_close([p.grad for p in wrapped.parameters()], [p.grad for p in oracle.parameters()])


def run_out_early(wrapped):
    rank, size = dist.get_rank(), dist.get_world_size()
    with wrapped.join():
        train(wrapped, share, steps=range(2 + rank))
    oracle = mlp()
    optimizer = torch.optim.SGD(oracle.parameters(), lr=0.1, momentum=0.9)
    for step in range(1 + size):
        optimizer.zero_grad()
        for part in batch(step).chunk(size)[max(0, step - 1) :]:
            (oracle(part).square().mean() / size).backward()
        optimizer.step()
    assert_same_model(wrapped, oracle)


def options(backend, hooked):
    rank, size = start(backend)
    expected = train(mlp())
    for choice in {}, {"gradient_as_bucket_view": True}, {"static_graph": True}:
        assert_same_model(train(wrap(mlp(rank), hooked, **choice), share), expected)
    assert communicator().counters().operations >= 12

    is_first = torch.arange(12).unsqueeze(1) < 12 // size
    wrapped = wrap(Branches(), hooked, find_unused_parameters=True)
    train(wrapped, lambda data: (share(data), share(is_first)))
    assert_same_model(wrapped, train(Branches(), lambda data: (data, is_first)))

    wrapped = train(wrap(Embeddings(sparse=True), hooked), share)
    assert wrapped.module.table.weight.grad.is_sparse
    assert_same_model(wrapped, train(Embeddings(sparse=False)))

    accumulate(wrap(mlp(), hooked))
    run_out_early(wrap(mlp(), hooked))


@pytest.mark.parametrize(("backend", "hooked"), SET_UPS)
def test_every_option(run, backend, hooked):
    run(3, options, backend, hooked)


def buffers():
    rank, _ = start()
    model = DistributedDataParallel(nn.BatchNorm1d(6).double())
    model(share(batch(0))).sum().backward()
    model.eval()(batch(0))
    oracle = nn.BatchNorm1d(6).double()
    oracle(batch(0)[:6])
    assert_close(model.module.running_var, oracle.running_var)
    with pytest.raises(RuntimeError, match="DDP expects same model"):
        DistributedDataParallel(nn.Sequential(*(nn.Linear(1, 1) for _ in range(rank + 1))))


def test_buffers_follow_rank_0_and_unlike_models_are_refused(run):
    run(2, buffers)


def built_in_hooks():
    rank, _ = start()

    def trained(register, group=None, **options):
        wrapped = DistributedDataParallel(mlp().float(), process_group=group, **options)
        register(wrapped)
        return train(wrapped, lambda data: share(data).float()).module.state_dict()

    expected = train(mlp().float(), lambda data: data.float()).state_dict()
    for hook, tolerance in [
        (default_hooks.allreduce_hook, 1e-6),
        (default_hooks.fp16_compress_hook, 1e-3),
        (default_hooks.bf16_compress_hook, 1e-2),
        (default_hooks.fp16_compress_wrapper(arena_hook), 1e-3),
    ]:
        found = trained(lambda ddp, hook=hook: ddp.register_comm_hook(None, hook), **MANY_BUCKETS)
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)
    for kind in dist.BuiltinCommHookType.ALLREDUCE, dist.BuiltinCommHookType.FP16_COMPRESS:
        found = trained(lambda ddp, kind=kind: ddp._register_builtin_comm_hook(kind))
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)

    def power_sgd(group, **options):
        def delayed(state, bucket):
            """Rank 0 reaches the next bucket long before this one's chain of collectives runs."""
            time.sleep(0.02 * rank)
            return powerSGD_hook.powerSGD_hook(state, bucket)

        state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2, min_compression_rate=1)
        return trained(lambda ddp: ddp.register_comm_hook(state, delayed), group, **options)

    # With one bucket, Gloo's order of collectives is safe too.
    gloo = dist.new_group(backend="gloo")
    torch.testing.assert_close(power_sgd(None), power_sgd(gloo))
    return power_sgd(None, **MANY_BUCKETS)


def test_the_built_in_comm_hooks(run):
    torch.testing.assert_close(*run(2, built_in_hooks), rtol=0, atol=0)


def hooks_on_a_rank_that_has_joined():
    rank, _ = start()
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
    models = [DistributedDataParallel(mlp().float(), **MANY_BUCKETS) for _ in range(2)]
    models[0].register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    models[1]._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    for model in models:
        with model.join():
            train(model, lambda data: share(data).float(), steps=range(3 + 10 * rank))
    return [model.state_dict() for model in models]


def test_comm_hooks_with_join(run):
    torch.testing.assert_close(*run(2, hooks_on_a_rank_that_has_joined), rtol=0, atol=0)


class Wide(nn.Module):
    """Fills several buckets, at which the compiler splits its graph."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(6, 400), nn.Linear(400, 400)).double()

    def forward(self, data):
        return self.layers(data)


def compiled(compiler):
    start()
    for hooked in False, True:
        wrapped = wrap(Wide(), hooked, bucket_cap_mb=1)
        train(torch.compile(wrapped, backend=compiler), share)
        assert_same_model(wrapped, train(Wide()))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0


def test_under_torch_compile(run):
    run(2, compiled, "aot_eager")


@pytest.mark.slow
def test_under_inductor(run_on_newest):
    run_on_newest(2, compiled, "inductor", env={"TORCHINDUCTOR_COMPILE_THREADS": 1}, timeout=280)


def traffic(backend):
    start(backend)
    layer = nn.Linear(1024, 1024, bias=False)
    wrapped = wrap(layer, hooked=True, gradient_as_bucket_view=True)
    for _ in range(3):
        before = communicator().counters().bytes_written
        wrapped(torch.ones(1, 1024)).sum().backward()
    # Half of the result goes to each of two ranks, and nothing to staging memory.
    assert communicator().counters().bytes_written - before == layer.weight.nbytes
    dist.destroy_process_group()
    del wrapped
    assert layer.weight.grad.eq(3).all()


@pytest.mark.parametrize("backend", ["ddp", "gloo"])
def test_the_hook_has_buckets_reduced_where_they_lie(run, backend):
    run(2, traffic, backend)
