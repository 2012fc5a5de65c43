"""Seconds per step of training loops that take turns. Arguments: WAYS WIDTH:ROUNDS..."""

import array
import contextlib
import itertools
import logging
import operator
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from tqdm import tqdm

import libddp.torch
from bench.ranks import common
from libddp.trainer import Trainer, get_loader

BATCH, WARM_UP_STEPS, TIMED_STEPS = 64, 3, 20
IGNORED, STEPS_PER_RECORD = -100, 10
Epoch = Callable[[], object]


def make_model(width: int) -> nn.Module:
    torch.manual_seed(0)
    layers = [layer for _ in range(4) for layer in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(width, 10))


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.01)


def torch_loader(data: TensorDataset) -> DataLoader[Any]:
    return DataLoader(data, BATCH, sampler=DistributedSampler(data, shuffle=False))


def by_hand(model: nn.Module, loader: Iterable[Any]) -> Epoch:
    libddp.torch.sync_gradients(model)
    optimizer = make_optimizer(model)

    def epoch() -> None:
        for inputs, labels in loader:
            optimizer.zero_grad()
            torch.autograd.backward(cross_entropy(model(inputs), labels))
            optimizer.step()

    return epoch


def by_hand_with_records(model: nn.Module, data: TensorDataset) -> Epoch:
    """With what a Trainer adds: exact weights, a mean loss, the times and a bar."""
    sync, optimizer = libddp.torch.sync_gradients(model), make_optimizer(model)
    loader, comm = get_loader(data, BATCH), sync.comm

    def epoch() -> None:
        rows = array.array("d")
        for step, (inputs, labels) in enumerate(tqdm(loader, disable=comm.rank != 0), 1):
            drawn, weight = time.perf_counter(), len(labels) - labels.tolist().count(IGNORED)
            optimizer.zero_grad()
            sync.set_weight(weight)
            loss = cross_entropy(model(inputs), labels)
            torch.autograd.backward(loss)
            optimizer.step()
            waited = comm.counters().seconds_waiting
            rows.extend((loss.item() * weight, weight, drawn, waited, time.perf_counter()))
            if step % STEPS_PER_RECORD == 0:
                comm.allreduce(rows)
                del rows[:]

    return epoch


def with_trainer(model: nn.Module, data: TensorDataset, folder: str | None = None) -> Epoch:
    trainer = Trainer(model, cross_entropy, make_optimizer(model), output_dir=folder)
    loader = get_loader(data, BATCH)
    return lambda: trainer.train(1, loader)


def with_accelerate(model: nn.Module, data: TensorDataset) -> Epoch:
    from accelerate import Accelerator, DistributedDataParallelKwargs

    views = DistributedDataParallelKwargs(gradient_as_bucket_view=True)
    accelerator = Accelerator(cpu=True, kwargs_handlers=[views])
    wrapped, optimizer, loader = accelerator.prepare(
        model, make_optimizer(model), DataLoader(data, BATCH)
    )

    def epoch() -> None:
        for inputs, labels in loader:
            optimizer.zero_grad()
            accelerator.backward(cross_entropy(wrapped(inputs), labels))
            optimizer.step()

    return epoch


def with_lightning(model: nn.Module, data: TensorDataset) -> Epoch:
    """`barebones` turns off its bar, logs and checkpoints."""
    import lightning
    from lightning.pytorch.strategies import DDPStrategy

    for name in "lightning.pytorch", "lightning.fabric":
        logging.getLogger(name).setLevel(logging.ERROR)

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: list[Tensor]) -> Tensor:
            return cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return make_optimizer(model)

    def epoch() -> None:
        strategy = DDPStrategy(process_group_backend="gloo", gradient_as_bucket_view=True)
        devices = dist.get_world_size()
        lightning.Trainer(
            accelerator="cpu", devices=devices, strategy=strategy, max_epochs=1, barebones=True
        ).fit(Module(), torch_loader(data))

    return epoch


def seconds_per_step(model: nn.Module, epoch: Epoch) -> float:
    """From one forward pass to the next, so that all that a loop does in between counts."""
    starts: list[float] = []
    with model.register_forward_pre_hook(lambda *_: starts.append(time.perf_counter())):
        epoch()
    return (starts[-1] - starts[WARM_UP_STEPS]) / TIMED_STEPS


def compare(ways: list[str], width: int, rounds: int) -> None:
    count = BATCH * dist.get_world_size() * (WARM_UP_STEPS + TIMED_STEPS + 1)
    inputs = torch.randn(count, width, generator=torch.Generator().manual_seed(1))
    data = TensorDataset(inputs, inputs[:, :10].argmax(1))
    with contextlib.ExitStack() as stack:
        folder = [stack.enter_context(tempfile.TemporaryDirectory())]
        dist.broadcast_object_list(folder)
        makers: dict[str, Callable[[nn.Module, TensorDataset], Epoch]] = {
            "hand": lambda model, data: by_hand(model, get_loader(data, BATCH)),
            "dataloader": lambda model, data: by_hand(model, torch_loader(data)),
            "records": by_hand_with_records,
            "trainer": with_trainer,
            "logging": lambda model, data: with_trainer(model, data, folder[0]),
            "accelerate": with_accelerate,
            "lightning": with_lightning,
        }
        models = {way: make_model(width) for way in ways}
        epochs = {way: makers[way](models[way], data) for way in ways}
        seconds: dict[str, list[float]] = {way: [] for way in ways}
        for number in range(rounds):
            for way in itertools.islice(itertools.cycle(ways), number, number + len(ways)):
                seconds[way].append(seconds_per_step(models[way], epochs[way]))
            for way in ways if number == 0 else ():
                torch.testing.assert_close(models[way].state_dict(), models["hand"].state_dict())
        dist.barrier()
    slowest = {way: common.greatest_over_ranks(seconds[way]) for way in ways}
    for way, found in slowest.items():
        common.report(f"{width}/{way}", statistics.median(found))
        # Within a round, so that a drift in the machine's speed cancels.
        ratios = list(map(operator.truediv, found, slowest["hand"]))
        common.report(f"{width}/{way}/ratio", statistics.median(ratios))


def main(ways: str, *cases: str) -> None:
    warnings.simplefilter("ignore")
    common.keep_freed_memory()
    dist.init_process_group("gloo")
    for case in cases:
        compare(ways.split(","), *map(int, case.split(":")))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
