"""How each kind of dataset becomes the steps of a pass."""

import array
import itertools
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

from libddp import Communicator, MismatchError, Sampler, StateError

from .drawing import Order, UserSampler
from .reading import NOTHING, Plan, Read, Source

_LABEL = "libddp.trainer loader step"


class Batch(NamedTuple):
    """One rank's part of a step."""

    data: Any
    """What `collate_fn` made of the samples, or None if this rank has none."""
    size: int
    """The number of this rank's samples."""
    total: int
    """The number of all replicas' samples."""
    indices: list[int]
    """The samples' indices in the dataset, or their places in a stream."""
    last: bool
    """Whether this step ends the epoch."""


# A batch, and by how much its step moves the position.
Steps = Iterator[tuple[Batch, int]]


@dataclass
class Dealer(ABC):
    dataset: Any
    source: Source
    batch_size: int
    drop_last: bool

    @abstractmethod
    def layout(self, replicas: int) -> str:
        """All that a position in an epoch depends on, but the seed. Checkpoints hold this text."""

    @abstractmethod
    def steps(self, plan: Plan, done: int, comm: Communicator, together: bool) -> Steps:
        """Only if the ranks iterate `together` may a step communicate."""

    def count(self) -> int:
        """What an epoch deals out. A TypeError if that is not known, as len() raises."""
        if not isinstance(self.dataset, Sized):
            raise TypeError("The loader has no length, because its dataset has none.")
        return len(self.dataset)

    def state_dict(self, in_epoch: bool) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        pass


@dataclass
class IndexDealer(Dealer):
    shuffle: bool = False

    def layout(self, replicas: int) -> str:
        return f"{len(self.dataset)} samples, {'shuffled' if self.shuffle else 'in order'}"

    def steps(self, plan: Plan, done: int, comm: Communicator, together: bool) -> Steps:
        return self._deal(plan, Order(len(self.dataset)))

    def _deal(self, plan: Plan, order: Order) -> Steps:
        sampler = Sampler(
            order.count,
            batch_size=self.batch_size,
            ranks=plan.replicas,
            shuffle=self.shuffle,
            drop_last=self.drop_last,
            seed=plan.seed,
            epoch=plan.epoch,
            start=plan.start,
        )
        step_size = self.batch_size * plan.replicas
        starts = range(plan.start, order.count, step_size)[: sampler.steps]
        shares, shares_ahead = itertools.tee(
            (start, order.samples_at(sampler.batch(step, plan.replica)))
            for step, start in enumerate(starts)
        )
        tasks = ((plan.seed_of_batch(at, plan.replica), own) for at, own in shares_ahead if own)
        batches = self.source.read(tasks, plan)
        for start, own in shares:
            stop = min(start + step_size, order.count)
            data, total = next(batches) if own else None, order.samples_between(start, stop)
            yield Batch(data, len(own), total, own, start == starts[-1]), stop - start


@dataclass(kw_only=True)
class DrawnDealer(IndexDealer):
    """Deals a user's sampler's indices, or a batch sampler's batches as if each were a sample."""

    sampler: UserSampler

    def layout(self, replicas: int) -> str:
        return "a batch sampler" if self.sampler.gives_batches else "a sampler"

    def count(self) -> int:
        if not isinstance(self.sampler.sampler, Sized):
            raise TypeError("The loader has no length, because its sampler has none.")
        return len(self.sampler.sampler)

    def steps(self, plan: Plan, done: int, comm: Communicator, together: bool) -> Steps:
        if plan.start == 0 or self.sampler.drawn is None:
            self.sampler.drawn = self.sampler.draw(comm, plan.seed, plan.epoch)
        return self._deal(plan, self.sampler.drawn)

    def state_dict(self, in_epoch: bool) -> dict[str, Any]:
        return self.sampler.state_dict(in_epoch)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.sampler.load_state_dict(state)


class StreamDealer(Dealer):
    def layout(self, replicas: int) -> str:
        return "a stream"

    def steps(self, plan: Plan, done: int, comm: Communicator, together: bool) -> Steps:
        reads = itertools.takewhile(lambda read: read.total, self._reads(plan))
        if not together:
            for read in reads:
                yield _batch_of(read, False), read.total
            return
        for read, more in _looking_ahead(reads):
            totals, mores, fingerprints = _exchange(comm, read.total, more, read.fingerprint)
            if len(set(totals)) > 1 or len(set(mores)) > 1:
                raise MismatchError(f"The ranks' streams differ in length. {_SAME_STREAM}")
            if len(set(fingerprints)) > 1:
                warnings.warn(f"The ranks' streams begin differently. {_SAME_STREAM}", stacklevel=3)
            if not read.total:
                return
            yield _batch_of(read, not more), read.total

    def _reads(self, plan: Plan) -> Iterator[Read]:
        if plan.number > 0 and hasattr(self.dataset, "__next__"):
            raise StateError(
                f"The dataset is a {type(self.dataset).__name__}, which can be read only once. "
                "Pass an object whose __iter__ starts afresh."
            )
        return self.source.read(zip(itertools.repeat(plan), itertools.count()), plan)


_SAME_STREAM = (
    "Each rank keeps its share of one stream, so all must read the same samples in the same order. "
    "If the dataset gives each rank its own, pass presharded=True."
)


@dataclass
class ShardDealer(StreamDealer):
    workers: int

    def layout(self, replicas: int) -> str:
        return f"{replicas} x {self.workers} shards in batches of {self.batch_size}"

    def count(self) -> int:
        raise TypeError("The loader has no length, because the ranks' shards may differ.")

    def steps(self, plan: Plan, done: int, comm: Communicator, together: bool) -> Steps:
        reads = itertools.islice(self._own_reads(plan), done, None)
        if not together:
            for read in reads:
                yield _batch_of(read, False), read.total
            return
        position = plan.start
        for read, more in _looking_ahead(reads):
            replicas, sizes, mores = _exchange(comm, plan.replica, read.total, more)
            size_of = dict(zip(replicas, sizes, strict=True))
            if not (total := sum(size_of.values())):
                return
            first = position + sum(size_of[other] for other in size_of if other < plan.replica)
            indices = list(range(first, first + read.total))
            yield Batch(read.data, read.total, total, indices, not any(mores)), total
            position += total

    def _own_reads(self, plan: Plan) -> Iterator[Read]:
        ended_in_a_row = 0
        for read in self._reads(plan):
            ended_in_a_row = 0 if read.total else ended_in_a_row + 1
            if ended_in_a_row == self.workers:
                return
            if read.total:
                yield read


def _batch_of(read: Read, last: bool) -> Batch:
    return Batch(read.data, len(read.indices), read.total, list(read.indices), last)


def _looking_ahead(reads: Iterator[Read]) -> Iterator[tuple[Read, bool]]:
    """Each read and whether another follows; then nothing, for ever."""
    for read, following in itertools.pairwise(itertools.chain(reads, itertools.repeat(NOTHING))):
        yield read, following.total > 0


def _exchange(comm: Communicator, *values: int) -> list[list[int]]:
    """Each value, from all ranks."""
    gathered = array.array("q", bytes(8 * len(values) * comm.size))
    comm.allgather(array.array("q", values), gathered, label=_LABEL)
    return [gathered[column :: len(values)].tolist() for column in range(len(values))]
