"""The loader, and its place in the data."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import libddp
from libddp import ArgumentError, Communicator, MismatchError, Sampler
from libddp._sampler import whole_number
from libddp._world import latest

from .._messages import gather_json
from .dealing import Batch, Dealer
from .reading import Plan


class _Place(NamedTuple):
    epoch: int
    step: int = 0
    position: int = 0
    """How much of the epoch's order all replicas together have been given."""
    layout: str = ""


class Loader:
    """What `get_loader` returns. Each pass is a new epoch, or the rest of one that was loaded."""

    def __init__(self, dealer: Dealer, seed: int, comm: Communicator | None) -> None:
        self._dealer, self._seed, self._comm = dealer, seed, comm
        self._replica: tuple[int, int] | None = None
        self._place = _Place(epoch=0)
        self._place_is_used = False
        self._passes = 0

    @property
    def dataset(self) -> Any:
        return self._dealer.dataset

    @property
    def batch_size(self) -> int:
        """Of each rank. With a batch sampler it is 1."""
        return self._dealer.batch_size

    @property
    def epoch(self) -> int:
        """The epoch that is under way, or else the next, from 0."""
        return self._place.epoch

    @property
    def step(self) -> int:
        """The steps that have been handed out in this epoch."""
        return self._place.step

    def __len__(self) -> int:
        """The steps of a whole epoch. A rank may have no batch in the last."""
        return Sampler(
            self._dealer.count(),
            batch_size=self.batch_size,
            ranks=self._share()[1],
            drop_last=self._dealer.drop_last,
        ).steps

    def __bool__(self) -> bool:
        return True  # or `if loader` would ask a stream for its length

    def __iter__(self) -> Iterator[Any]:
        """This rank's batches. Communicates only to draw a user's sampler."""
        return (batch.data for batch in self._pass(together=False) if batch.size)

    def steps(self) -> Iterator[Batch]:
        """Collective. The same number of steps on every rank, whether or not it has samples."""
        return self._pass(together=True)

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass this epoch. A place in it that was loaded is kept."""
        epoch = whole_number(epoch, "epoch")
        if epoch != self.epoch or self._place_is_used:
            self._move_to(_Place(epoch))

    def set_replica(self, index: int, count: int) -> None:
        """From the next pass on, deals to `count` replicas in place of the ranks, and takes one's.

        The stages of a pipeline pass the same index, and so get the same batches.
        """
        count = whole_number(count, "The number of replicas", least=1, bits=31)
        if (index := whole_number(index, "The replica")) >= count:
            raise ArgumentError(f"The replica is {index}, but the replicas are 0 to {count - 1}.")
        self._replica = index, count

    def state_dict(self) -> dict[str, Any]:
        """The place after the last step that was handed out. Rank 0's serves any world size."""
        sampler = self._dealer.state_dict(in_epoch=self._place.position > 0)
        return {**self._place._asdict(), "seed": self._seed, "sampler": sampler}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next pass goes on from there, with the saved seed. All ranks pass the same."""
        try:
            place = _Place(*(state[field] for field in _Place._fields))
            seed, sampler = state["seed"], state["sampler"]
        except (KeyError, TypeError) as error:
            raise ArgumentError(f"This is not the state of a libddp loader: {error!r}") from error
        self._dealer.load_state_dict(sampler)
        self._seed = seed
        self._move_to(place)

    def close(self) -> None:
        """Ends the workers that are kept between passes. Another pass starts new ones."""
        self._dealer.source.close()

    def _communicator(self) -> Communicator:
        return libddp.world() if self._comm is None else latest(self._comm)

    def _share(self) -> tuple[int, int]:
        comm = self._communicator()
        return self._replica or (comm.rank, comm.size)

    def _move_to(self, place: _Place) -> None:
        self._place, self._place_is_used = place, False

    def _pass(self, together: bool) -> Iterator[Batch]:
        comm, (replica, replicas) = self._communicator(), self._share()
        epoch, step, position, layout = self._first_place(self._dealer.layout(replicas))
        plan = Plan(self._passes, self._seed, epoch, position, replica, replicas)
        if together:
            self._check_agreement(comm, plan, layout)
        self._passes += 1
        self._place, self._place_is_used = _Place(epoch, step, position, layout), True
        for batch, advance in self._dealer.steps(plan, step, comm, together):
            step, position = step + 1, position + advance
            self._place, self._place_is_used = _Place(epoch, step, position, layout), True
            yield batch
        self._move_to(_Place(epoch + 1))

    def _first_place(self, layout: str) -> _Place:
        place = _Place(self.epoch + 1) if self._place_is_used else self._place
        if place.position > 0 and place.layout != layout:
            warnings.warn(
                f"Epoch {place.epoch} starts over, because the loader's place was saved for "
                f"{place.layout}, and it now has {layout}.",
                stacklevel=3,
            )
            place = _Place(place.epoch)
        return place._replace(layout=layout)

    def _check_agreement(self, comm: Communicator, plan: Plan, layout: str) -> None:
        own = {
            "data": layout,
            "batch_size": self.batch_size,
            "drop_last": self._dealer.drop_last,
            "seed": plan.seed,
            "epoch": plan.epoch,
            "position": plan.start,
            "number of replicas": plan.replicas,
        }
        first, *others = gather_json(comm, "libddp.trainer loader", own)
        for rank, other in enumerate(others, 1):
            for name in own:
                if other[name] != first[name]:
                    raise MismatchError(
                        f"The loader's {name} is {first[name]!r} on rank 0, but {other[name]!r} on "
                        f"rank {rank}. Build it alike on all ranks, for the whole dataset, and "
                        "call set_epoch if only some of them have iterated it."
                    )
