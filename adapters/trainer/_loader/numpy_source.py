"""Runs a reader without torch, in this process or in workers."""

import collections
import copy
import itertools
import multiprocessing
import multiprocessing.util
import os
import pickle
import queue
import signal
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from libddp import ArgumentError, Error
from libddp._sampler import whole_number
from libddp._world import LOADER_WORKER

from .._randomness import derive_seed, seed_process
from .reading import Plan, Reader
from .stop_signals import catch, held_back, stop_signals

_OPTIONS = ("multiprocessing_context", "persistent_workers", "prefetch_factor", "worker_init_fn")


def collate(samples: list[Any]) -> Any:
    """Stacks numbers and arrays, inside any dicts, tuples and lists. Others stay in a list."""
    first = samples[0]
    if isinstance(first, str | bytes):
        return list(samples)
    if isinstance(first, Mapping):
        return {key: collate([sample[key] for sample in samples]) for key in first}
    try:
        if isinstance(first, int | float) or hasattr(first, "__array__"):
            return np.array(samples)
        if not isinstance(first, list | tuple):
            return list(samples)
        columns = list(zip(*samples, strict=True))
    except ValueError as error:
        raise ArgumentError(
            f"The samples of a batch differ in shape ({error}). Pass a collate_fn that pads them."
        ) from error
    fields = [collate(list(column)) for column in columns]
    return type(first)(*fields) if hasattr(first, "_fields") else type(first)(fields)


class NumpySource:
    def __init__(self, reader: Reader, num_workers: int, options: dict[str, Any]) -> None:
        if unknown := sorted(set(options) - set(_OPTIONS)):
            raise ArgumentError(
                f"{unknown[0]} is no option of the NumPy loader, which takes "
                f"{', '.join(_OPTIONS)}. For DataLoader's, pass framework='torch'."
            )
        self._reader, self._count = reader, num_workers
        self._init = options.get("worker_init_fn")
        self._ahead = whole_number(options.get("prefetch_factor") or 2, "prefetch_factor", least=1)
        self._persistent = options.get("persistent_workers", True)
        # JAX's threads make a fork unsafe.
        context = options.get("multiprocessing_context") or "spawn"
        self._context = multiprocessing.get_context(context) if type(context) is str else context
        self._idle: list[_Worker] = []

    def read(self, tasks: Iterator[Any], plan: Plan) -> Iterator[Any]:
        if self._count == 0:
            return map(copy.copy(self._reader).__getitem__, tasks)
        return self._read_in_workers(tasks, plan)

    def close(self) -> None:
        self._idle = []

    def _read_in_workers(self, tasks: Iterator[Any], plan: Plan) -> Iterator[Any]:
        workers, self._idle = self._idle, []
        workers = workers or [
            _Worker(self._context, self._reader, number, self._init, plan)
            for number in range(self._count)
        ]
        busy: collections.deque[_Worker] = collections.deque()
        try:
            for worker, task in zip(itertools.cycle(workers), tasks):
                worker.submit(task)
                busy.append(worker)
                if len(busy) > self._ahead * self._count:
                    yield busy.popleft().result()
            while busy:
                yield busy.popleft().result()
        except GeneratorExit:
            for worker in busy:
                worker.unwanted += 1
        if self._persistent:
            self._idle = workers


class _Worker:
    """A process that is killed when this object is dropped."""

    def __init__(self, context: Any, reader: Reader, number: int, init: Any, plan: Plan) -> None:
        self.unwanted, signals = 0, {signal.SIGINT, *stop_signals()}
        self._connection, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve,
            args=(theirs, reader, number, init, plan, signals),
            name=f"{LOADER_WORKER} {number}",
            daemon=True,
        )
        with theirs, held_back(signals, context):
            try:
                self._process.start()
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                raise ArgumentError(
                    f"The dataset cannot be sent to a worker: {error}. Define it and collate_fn at "
                    "the top level of a module, or pass num_workers=0."
                ) from error
        multiprocessing.util.Finalize(self, _kill, (self._process,), exitpriority=0)

    def submit(self, task: Any) -> None:
        try:
            self._connection.send(task)
        except OSError as error:
            raise self._lost() from error

    def result(self) -> Any:
        try:
            while self.unwanted:
                self._connection.recv_bytes()
                self.unwanted -= 1
            failure, batch = self._connection.recv()
        except (EOFError, OSError) as error:
            raise self._lost() from error
        if failure is not None:
            raise Error(f"The {self._process.name} raised:\n{failure}")
        return batch

    def _lost(self) -> Error:
        self._process.join(5)
        return Error(
            f"The {self._process.name} has ended, with exit code {self._process.exitcode}. -9 "
            "usually means that memory ran out; otherwise its output has the cause."
        )


def _kill(process: multiprocessing.Process) -> None:
    process.kill()
    process.join()


def _serve(
    connection: Connection,
    reader: Reader,
    number: int,
    init: Callable[[int], None] | None,
    plan: Plan,
    signals: set[int],
) -> None:
    catch(signals, lambda *_: None)
    results: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_send_all, args=(connection, results), daemon=True).start()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    reader.worker = number
    seed_process(derive_seed("worker", plan.seed, plan.epoch, plan.replica, number))
    if init is not None:
        init(number)
    while True:
        try:
            task = connection.recv()
        except (EOFError, OSError):
            return
        try:
            results.put(pickle.dumps((None, reader[task]), pickle.HIGHEST_PROTOCOL))
        except Exception:
            results.put(pickle.dumps((traceback.format_exc(), None)))


def _send_all(connection: Connection, results: "queue.SimpleQueue[bytes]") -> None:
    try:
        while True:
            connection.send_bytes(results.get())
    except OSError:
        os._exit(0)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)
