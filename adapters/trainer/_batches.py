"""Draws each step's batches, so that all ranks make the same number of steps."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from libddp import ArgumentError, Communicator

from ._loader import Loader
from ._messages import largest


class Draw(NamedTuple):
    batches: list[Any]
    """Fewer than asked for, or none, where this rank has run out."""
    is_last: bool
    """Is known only for a loader from get_loader."""


def draws_of(
    loader: Iterable[Any], comm: Communicator, count: int, epoch: int, done: int
) -> Iterator[Draw]:
    """Collective. The steps of an epoch after the first `done`, with `count` batches each."""
    for part in loader, getattr(loader, "sampler", None):
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)  # type: ignore[union-attr]
    if isinstance(loader, Loader):
        dealt = loader.steps()
        while drawn := list(itertools.islice(dealt, count)):
            if drawn[-1].last:
                next(dealt, None)
            yield Draw([batch.data for batch in drawn if batch.size], drawn[-1].last)
        return
    batches = itertools.islice(loader, done * count, None)
    while True:
        own = list(itertools.islice(batches, count))
        if not largest(comm, "libddp.trainer step", len(own)):
            return
        yield Draw(own, False)


def in_step(loader: Iterable[Any], comm: Communicator) -> Iterator[tuple[Any, Sequence[int]]]:
    """Collective. Each step's batch, or None, and its samples' indices if they are known."""
    if isinstance(loader, Loader):
        yield from ((batch.data, batch.indices) for batch in loader.steps())
        return
    for batch in itertools.chain(loader, itertools.repeat(None)):
        if not largest(comm, "libddp.trainer batch", batch is not None):
            return
        yield batch, ()


def require_iterable(name: str, loader: object) -> None:
    if isinstance(loader, str | Mapping) or not isinstance(loader, Iterable):
        raise ArgumentError(
            f"The {name} is a {type(loader).__name__}. Pass get_loader(dataset, batch_size=...), "
            "or an iterable of this rank's batches."
        )


def first_length(batch: Any) -> int | None:
    """The length of the first array in nested dicts, lists and tuples."""
    if not isinstance(batch, (list, tuple)):
        if shape := getattr(batch, "shape", None):
            return int(shape[0])
        batch = batch.values() if isinstance(batch, Mapping) else ()
    for part in batch:
        if (length := first_length(part)) is not None:
            return length
    return None
