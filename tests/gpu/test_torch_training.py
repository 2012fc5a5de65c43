"""sync_gradients on a GPU, against one process that trains on all ranks' batches on the CPU."""

import math
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_gpu_support import (
    ALL_LAYOUTS,
    GPU,
    assert_equal,
    keep_busy,
    never_waiting,
    run_cases,
    share_the_card,
)
from torch_support import Fail, batch, loss, mlp, momentum_sgd, plain_copy

import libddp
import libddp.torch

pytestmark = pytest.mark.gpu


class Twins:
    """A synchronised model on the GPU beside its oracle."""

    def __init__(self, comm, model, optimizer=momentum_sgd, tolerance=1e-9, **options):
        self.comm, self.tolerance = comm, tolerance
        self.model = model.to(GPU)
        self.sync = libddp.torch.sync_gradients(model, comm=comm, bucket_bytes=256, **options)
        self.oracle = plain_copy(model).cpu()
        self.optimizer, self.oracle_optimizer = optimizer(model), momentum_sgd(self.oracle)
        self.is_last = comm.rank == comm.size - 1

    def share(self, data):
        """Rank 0 gets more than rank 1."""
        cuts = [2 * len(data[0]) // 3][: self.comm.size - 1]
        return [tensor.tensor_split(cuts)[self.comm.rank].to(GPU) for tensor in data]

    def backward(self, own, loss=loss):
        self.sync.set_weight(len(own[0]))
        loss(self.model, own).backward()

    def update(self, set_to_none=True):
        for optimizer in self.optimizer, self.oracle_optimizer:
            optimizer.step()
            optimizer.zero_grad(set_to_none)

    def train(self, steps=3, loss=loss, set_to_none=True, last_step_waits=True):
        for step in range(steps):
            own = self.share(batch(step))
            loss(self.oracle, batch(step)).backward()
            is_checked = step == steps - 1 and not last_step_waits and self.orders_streams
            with never_waiting(is_checked):
                self.backward(own, loss)
                self.update(set_to_none)
        self.check()

    @property
    def orders_streams(self):
        return self.comm.device_transport != "staged"

    def check(self):
        state = self.model.state_dict()
        on_host = {name: tensor.cpu() for name, tensor in state.items()}
        tolerances = {"rtol": self.tolerance, "atol": self.tolerance}
        torch.testing.assert_close(on_host, self.oracle.state_dict(), **tolerances)
        self.comm.check_replicas({name: t.contiguous().view(-1) for name, t in on_host.items()})
        self.sync.check_replicas()
        self.sync.remove()


def plain(comm):
    Twins(comm, mlp()).train(last_step_waits=False)
    Twins(comm, mlp(), overlap=False).train(set_to_none=False)


def side_streams(comm):
    class Forked(nn.Sequential):
        def forward(self, inputs):
            if not inputs.is_cuda:
                return super().forward(inputs)
            main = torch.cuda.current_stream()
            side.wait_stream(main)
            with torch.cuda.stream(side):
                hidden = self[0](inputs)
                hidden.register_hook(lambda _: keep_busy(0.05) and None)
            main.wait_stream(side)
            return self[2](self[1](hidden))

    side = torch.cuda.Stream()
    with torch.cuda.stream(torch.cuda.Stream()):
        Twins(comm, Forked(*mlp())).train()


def unused_parameters(comm):
    twins = Twins(comm, nn.ModuleList([mlp(), mlp(), mlp()]))
    for step in range(3):
        loss(twins.model[comm.rank], [tensor.to(GPU) for tensor in batch(step)]).backward()
        (sum(loss(twins.oracle[r], batch(step)) for r in range(comm.size)) / comm.size).backward()
        assert twins.model[2][0].weight.grad is None
        assert "2.0.weight" in twins.sync.last_step.unused
        twins.update()
    twins.check()


def accumulation(comm):
    twins = Twins(comm, mlp())
    for step in range(3):
        inputs, targets = batch(step, 18)
        first, second = (
            twins.share((inputs[:6], targets[:6])),
            twins.share((inputs[6:], targets[6:])),
        )
        loss(twins.oracle, (inputs, targets)).backward()
        with never_waiting(step == 2 and twins.orders_streams):
            with twins.sync.no_sync():
                twins.backward(first)
            twins.backward(second)
            twins.update()
    twins.check()


def reentrant_checkpoints(comm):
    def twice(model, data):
        hidden = model[0](data[0])
        for _ in range(2):
            hidden = checkpoint(model[1], hidden, use_reentrant=True)
        return (model[3](model[2](hidden)) - data[1]).square().mean()

    Twins(comm, mlp(nn.Linear(8, 8))).train(loss=twice)


def batch_norm(comm):
    layers = libddp.torch.SyncBatchNorm(8), libddp.torch.SyncBatchNorm(8, momentum=None)
    Twins(comm, mlp(*layers)).train(last_step_waits=comm.size == 1)


def sparse_gradients(comm):
    def looked_up(model, data):
        return (model(data[0].argmax(1)) - data[1]).square().mean()

    Twins(comm, nn.Embedding(6, 3, sparse=True)).train(loss=looked_up)


def own_reduction(comm):
    def reduce(bucket, own):
        keep_busy(0.01)
        doubled = bucket * 2
        own.allreduce(doubled)
        bucket.copy_(doubled / 2)

    Twins(comm, mlp(), reduce=reduce).train()


def a_pass_that_raises(comm):
    twins = Twins(comm, mlp(Fail()))
    twins.backward(twins.share(batch(9)))
    twins.optimizer.zero_grad()
    twins.model[1].armed = twins.is_last
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            twins.backward(twins.share(batch(9)))
        except ZeroDivisionError:
            twins.sync.drop_step()
    assert twins.is_last or libddp.torch.DroppedStepWarning in [found.category for found in caught]
    assert twins.sync.last_step.dropped
    assert all(parameter.grad is None for parameter in twins.model.parameters())
    twins.model[1].armed = False
    twins.train()


def joining_and_state(comm):
    twins = Twins(comm, mlp(nn.BatchNorm1d(8).eval()))
    with twins.sync.join(twins.optimizer):
        for step in range(3 - 2 * comm.rank):
            twins.backward([tensor.to(GPU) for tensor in batch(step)])
            twins.optimizer.step()
            twins.optimizer.zero_grad()
    for step in range(3):
        loss(twins.oracle, batch(step)).backward()
        twins.update()
    state = {"on the GPU": torch.arange(3, device=GPU), "on the CPU": torch.ones(2)}
    libddp.torch.broadcast_state(received := {} if comm.rank else dict(state), comm=comm)
    torch.testing.assert_close(received, state)
    twins.train()


def a_model_that_moves(comm):
    model = mlp()
    sync = libddp.torch.sync_gradients(model, comm=comm)
    oracle = plain_copy(model)
    loss(oracle, batch(0)).backward()
    loss(model.to(GPU), [tensor.to(GPU) for tensor in batch(0)]).backward()
    torch.testing.assert_close(model[0].bias.grad, oracle[0].bias.grad.to(GPU))
    sync.remove()
    model[0].cpu()
    with pytest.raises(libddp.UnsupportedError, match=r"is on cpu and .* on cuda:0"):
        libddp.torch.sync_gradients(model, comm=comm)


def fused_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, fused=True)


def train_scaled(twins, steps=7, overflow=3, limit=0.5, autocast=True, disturb=None):
    """One rank overflows in one step, which the oracle skips."""
    scaler = libddp.torch.GradScaler("cuda", 1024, growth_interval=2)
    oracle_scaler = torch.amp.GradScaler("cpu", 1024, growth_interval=2)
    is_fused = twins.optimizer.defaults["fused"]
    for step in range(steps):
        own, factor = twins.share(batch(step)), math.inf if step == overflow else 1.0
        with never_waiting(step == steps - 1 and is_fused and twins.orders_streams):
            twins.sync.set_weight(len(own[0]))
            with torch.autocast("cuda", torch.float16, enabled=autocast):
                found = loss(twins.model, own)
            scaler.scale(found * (factor if twins.is_last and not disturb else 1)).backward()
            if disturb and twins.is_last and step == overflow:
                disturb(twins.model[0].bias.grad)
            scaler.unscale_(twins.optimizer)
            norm = libddp.torch.clip_grad_norm_(twins.model.parameters(), limit)
            scaler.step(twins.optimizer)
            scaler.update()
            twins.optimizer.zero_grad()
        oracle_scaler.scale(loss(twins.oracle, batch(step)) * factor).backward()
        oracle_scaler.unscale_(twins.oracle_optimizer)
        expected = nn.utils.clip_grad_norm_(twins.oracle.parameters(), limit)
        oracle_scaler.step(twins.oracle_optimizer)
        oracle_scaler.update()
        twins.oracle_optimizer.zero_grad()
        assert scaler.get_scale() == oracle_scaler.get_scale()
        if step != overflow:
            assert expected > limit
            assert norm.item() == pytest.approx(expected.item(), rel=10 * twins.tolerance)
    assert scaler.state_dict().items() >= oracle_scaler.state_dict().items()


def float16_with_overflow_and_clipping(comm):
    for optimizer in fused_sgd, momentum_sgd:
        twins = Twins(comm, mlp(), optimizer, tolerance=1e-3)
        train_scaled(twins, limit=0.1)
        twins.check()


def one_rank_spoils_its_gradient(comm):
    twins = Twins(comm, mlp(), fused_sgd, tolerance=1e-5)
    train_scaled(twins, limit=0.1, autocast=False, disturb=lambda grad: grad.fill_(math.nan))
    twins.check()


def compression(comm):
    for dtype in torch.bfloat16, torch.float16:
        twins = Twins(comm, mlp(), fused_sgd, 2e-3, compression=dtype, error_feedback=True)
        train_scaled(twins, limit=0.1, autocast=False)
        saved = twins.sync.residuals()
        assert comm.size == 1 or any(residual.any() for residual in saved.values())
        twins.sync.load_residuals({name: residual.cpu() for name, residual in saved.items()})
        torch.testing.assert_close(twins.sync.residuals(), saved)
        twins.check()


def sitting_out_with_a_scaler(comm):
    twins, scaler = Twins(comm, mlp(), fused_sgd, 1e-5), libddp.torch.GradScaler(init_scale=1000)
    for step in range(4):
        if comm.rank == 1 and step % 2 == 0:
            twins.sync.sit_out()
        else:
            scaler.scale(loss(twins.model, [tensor.to(GPU) for tensor in batch(step)])).backward()
        scaler.step(twins.optimizer)
        scaler.update()
        twins.optimizer.zero_grad()
        loss(twins.oracle, batch(step)).backward()
        twins.update()
    twins.check()


def clipping_and_casts(comm):
    twins = Twins(comm, mlp(), tolerance=1e-5)
    for step, (name, arguments) in enumerate(
        [
            ("clip_grad_norm_", (0.1,)),
            ("clip_grad_norm_", (0.01, math.inf)),
            ("clip_grad_norm_", (0.1, 2, True)),
            ("clip_grad_value_", (0.01,)),
        ]
    ):
        twins.backward(twins.share(batch(step)))
        loss(twins.oracle, batch(step)).backward()
        for model, module in (twins.model, libddp.torch), (twins.oracle, nn.utils):
            model[0].weight.grad.data.mul_(3)  # which moves no version counter
            getattr(module, name)(model.parameters(), *arguments)
        twins.update()
    twins.check()
    narrow = torch.empty(2, 2, dtype=torch.float16, device=GPU)
    found = libddp.torch.copy_tensors([torch.full((2, 2), 3.0, device=GPU)], [narrow], 2)
    assert_equal(narrow, torch.full((2, 2), 6, dtype=torch.float16))
    assert found.norm == 12 and not found.not_finite


CASES = {
    "steps": [plain, side_streams, unused_parameters, accumulation, reentrant_checkpoints],
    "models": [
        batch_norm,
        sparse_gradients,
        own_reduction,
        a_pass_that_raises,
        joining_and_state,
        a_model_that_moves,
    ],
    "precision": [
        float16_with_overflow_and_clipping,
        one_rank_spoils_its_gradient,
        compression,
        sitting_out_with_a_scaler,
        clipping_and_casts,
    ],
}


def run_job(transport, topic):
    share_the_card(transport)
    torch.set_default_dtype(torch.float32 if topic == "precision" else torch.float64)
    torch.manual_seed(int(os.environ["RANK"]))

    def connect():
        comm = libddp.Communicator()
        return comm, comm

    run_cases(CASES[topic], connect)


@pytest.mark.parametrize("topic", CASES)
@pytest.mark.parametrize(("size", "transport"), ALL_LAYOUTS)
def test_training_matches_one_process(run_ranks, size, transport, topic):
    run_ranks(size, run_job, transport, topic)


def test_the_example_learns_on_the_gpu():
    pytest.importorskip("sklearn", reason="the example reads scikit-learn's digits")
    example = Path(__file__).parents[2] / "examples" / "digits.py"
    ddp = Path(libddp.__file__).parent / "bin" / "ddp"
    command = [ddp, "run", "-n", "2", sys.executable, example, "--precision", "fp16"]
    output = subprocess.check_output([*command, "--epochs", "4"], text=True, timeout=120)
    [accuracy] = re.findall(r"test accuracy: ([\d.]+)% \(ranks: 2, on cuda", output)
    assert float(accuracy) > 93
