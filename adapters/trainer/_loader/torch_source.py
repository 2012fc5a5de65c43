"""Runs a reader in torch's DataLoader."""

import copy
import dataclasses
import multiprocessing
import multiprocessing.util
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils import worker as torch_worker

from libddp import ArgumentError

from .._randomness import derive_seed
from .reading import Plan, Reader, StreamReader
from .stop_signals import catch, held_back, stop_signals


class _Tasks:
    """The DataLoader's sampler, which is given each pass's tasks."""

    def __init__(self) -> None:
        self.tasks: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.tasks


def _unchanged(batch: Any) -> Any:
    return batch


class _WorkerStart:
    def __init__(self, users: Callable[[int], None] | None) -> None:
        self.users = users
        self.signals: set[int] = set()
        # At exit multiprocessing ends the workers by SIGTERM, which they must then obey.
        self.rank_is_done = multiprocessing.RawValue("b", 0)
        multiprocessing.util.Finalize(
            self, setattr, (self.rank_is_done, "value", 1), exitpriority=0
        )

    def __call__(self, worker: int) -> None:
        catch(self.signals, self._on_signal)
        info = torch.utils.data.get_worker_info()
        assert info is not None
        reader: Any = info.dataset
        reader.worker = worker
        # Users' code expects its own dataset here. A stream must not split itself among workers.
        alone = {"id": 0, "num_workers": 1} if type(reader) is StreamReader else {}
        changes: dict[str, Any] = {"dataset": reader.dataset, **alone}
        torch_worker._worker_info = dataclasses.replace(info, **changes)
        if self.users is not None:
            self.users(worker)

    def _on_signal(self, number: int, frame: object) -> None:
        if self.rank_is_done.value:
            os._exit(0)


class TorchSource:
    def __init__(self, reader: Reader, num_workers: int, options: dict[str, Any]) -> None:
        if "generator" in options:
            raise ArgumentError("get_loader takes no generator. Pass seed= instead.")
        if not options.get("in_order", True):
            raise ArgumentError("in_order=False would make an epoch unrepeatable. Leave it out.")
        self._reader = reader
        self._options = {**options, "num_workers": num_workers}
        self._start = _WorkerStart(options.get("worker_init_fn")) if num_workers else None
        self._options["worker_init_fn"] = self._start
        try:
            self._loader = self._build()
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"torch's DataLoader refuses these options: {error}") from error

    def _build(self) -> DataLoader[Any]:
        reader: Any = copy.copy(self._reader)
        return DataLoader(
            reader,
            batch_size=None,
            sampler=_Tasks(),
            collate_fn=_unchanged,
            generator=torch.Generator(),  # or it would draw from the process's
            **self._options,
        )

    def read(self, tasks: Iterator[Any], plan: Plan) -> Iterator[Any]:
        loader = self._loader if self._loader.persistent_workers else self._build()
        assert isinstance(loader.sampler, _Tasks) and loader.generator is not None
        loader.sampler.tasks = tasks
        seed = derive_seed("workers", plan.seed, plan.epoch, plan.replica)
        loader.generator.manual_seed(int.from_bytes(seed[:8], "little"))
        if self._start is None:
            return iter(loader)
        self._start.signals = stop_signals()
        with held_back(self._start.signals, loader.multiprocessing_context):
            return iter(loader)

    def close(self) -> None:
        self._loader = self._build()
