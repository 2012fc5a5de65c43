"""Turns a task into a batch, in a worker or in the rank's own process.

A task holds all that its batch depends on, so the number of workers changes no sample.
"""

import contextlib
import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from libddp import Sampler

from .._randomness import RandomStream, derive_seed, seeded

Collate = Callable[[list[Any]], Any]
_FINGERPRINTED_SAMPLES = 8


class Plan(NamedTuple):
    """One pass over the data."""

    number: int
    seed: int
    epoch: int
    start: int
    replica: int
    replicas: int

    def seed_of_batch(self, *place: int) -> bytes:
        return derive_seed("batch", self.seed, self.epoch, *place)


class Read(NamedTuple):
    data: Any
    indices: range
    total: int
    fingerprint: int = 0


NOTHING = Read(None, range(0), 0)


class Reader(Protocol):
    dataset: Any
    worker: int

    def __getitem__(self, task: Any) -> Any: ...


class Source(Protocol):
    def read(self, tasks: Iterator[Any], plan: Plan) -> Iterator[Any]:
        """The tasks' results, in order. Workers take the tasks in turn."""

    def close(self) -> None: ...


class IndexReader:
    def __init__(self, dataset: Any, collate: Collate) -> None:
        self.dataset, self.collate, self.worker = dataset, collate, 0

    def __getitem__(self, task: tuple[bytes, list[int]]) -> Any:
        seed, indices = task
        with seeded(seed):
            if fetch := getattr(self.dataset, "__getitems__", None):
                return self.collate(fetch(indices))
            try:
                samples = [self.dataset[index] for index in indices]
            except StopIteration as error:
                raise RuntimeError("The dataset's __getitem__ raised StopIteration.") from error
            return self.collate(samples)


class _Cursor:
    """A place in a stream, which draws from a random stream of its own."""

    def __init__(self, dataset: Any, plan: Plan, seed: bytes) -> None:
        self.plan, self.position = plan, 0
        self._random = RandomStream(seed)
        with self._random:
            if hasattr(dataset, "set_epoch"):
                dataset.set_epoch(plan.epoch)
            # A chain stays at its end, even if the iterator would not.
            self._samples = itertools.chain(iter(dataset))

    def take(self, first: int, count: int) -> list[Any]:
        skipped, self.position = first - self.position, first + count
        with self._random:
            return list(itertools.islice(self._samples, skipped, skipped + count))


class StreamReader:
    """Reads the whole stream, which is the same everywhere, and keeps this rank's share."""

    def __init__(self, dataset: Any, collate: Collate, batch_size: int, drop_last: bool) -> None:
        self.dataset, self.collate, self.worker = dataset, collate, 0
        self.batch_size, self.drop_last = batch_size, drop_last
        self._cursor: _Cursor | None = None

    def __getitem__(self, task: tuple[Plan, int]) -> Read:
        plan, step = task
        if self._cursor is None or self._cursor.plan != plan:
            self._cursor = _Cursor(self.dataset, plan, derive_seed("stream", plan.seed, plan.epoch))
        step_size = plan.replicas * self.batch_size
        first = plan.start + step * step_size
        samples = self._cursor.take(first, step_size)
        if not samples or (self.drop_last and len(samples) < step_size):
            return NOTHING
        dealer = Sampler(len(samples), batch_size=self.batch_size, ranks=plan.replicas)
        own = dealer.batch(0, plan.replica)
        fingerprint = _fingerprint(samples[:_FINGERPRINTED_SAMPLES], 0) if step == 0 else 0
        if not own:
            return Read(None, range(0), len(samples), fingerprint)
        indices = range(first + own[0], first + own[-1] + 1)
        with seeded(plan.seed_of_batch(indices.start)):
            return Read(self.collate([samples[i] for i in own]), indices, len(samples), fingerprint)


class ShardReader(StreamReader):
    """Reads a stream that holds only this rank's and this worker's samples."""

    def __getitem__(self, task: tuple[Plan, int]) -> Read:
        plan, _ = task
        if self._cursor is None or self._cursor.plan != plan:
            seed = derive_seed("shard", plan.seed, plan.epoch, plan.replica, self.worker)
            self._cursor = _Cursor(self.dataset, plan, seed)
        first = self._cursor.position
        samples = self._cursor.take(first, self.batch_size)
        if not samples or (self.drop_last and len(samples) < self.batch_size):
            return NOTHING
        with seeded(plan.seed_of_batch(first, plan.replica, self.worker)):
            return Read(self.collate(samples), range(len(samples)), len(samples))


def _fingerprint(value: Any, so_far: int) -> int:
    """Covers numbers, text and arrays in containers, and passes over anything else."""
    if isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            so_far = _fingerprint(part, so_far)
    elif isinstance(value, str | bytes | int | float):
        return zlib.crc32(ascii(value).encode(), so_far)
    elif hasattr(value, "__array__"):
        with contextlib.suppress(TypeError, RuntimeError):  # as for bfloat16, or on a GPU
            if not (array := np.asarray(value)).dtype.hasobject:
                return zlib.crc32(array.tobytes(), so_far)
    return so_far
