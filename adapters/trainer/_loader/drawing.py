"""A user's sampler, drawn on rank 0 alone."""

import array
import itertools
import json
from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np

from libddp import ArgumentError, Communicator, MismatchError

from .._messages import gather_bytes, gather_json
from .._randomness import derive_seed, seeded

_LABEL = "libddp.trainer sampler"
# Where a sampler with no length counts as endless.
MOST_UNSIZED_INDICES = 100_000_000


class Order:
    """What is dealt out. Here each place holds the sample of that number."""

    def __init__(self, count: int) -> None:
        self.count = count

    def samples_at(self, places: list[int]) -> list[int]:
        return places

    def samples_between(self, start: int, stop: int) -> int:
        return stop - start


class Drawn(Order):
    """Each place holds an index or, if there are bounds, the batch between two of them."""

    def __init__(self, indices: bytes | bytearray = b"", bounds: bytes | bytearray = b"") -> None:
        self.indices, self.bounds = array.array("q", indices), array.array("q", bounds)
        super().__init__(len(self.bounds) - 1 if self.bounds else len(self.indices))

    def samples_at(self, places: list[int]) -> list[int]:
        if self.bounds and places:
            return self.indices[self.bounds[places[0]] : self.bounds[places[0] + 1]].tolist()
        return [self.indices[place] for place in places]

    def samples_between(self, start: int, stop: int) -> int:
        return self.bounds[stop] - self.bounds[start] if self.bounds else stop - start

    def parts(self) -> list[bytes]:
        return [self.indices.tobytes(), self.bounds.tobytes()]


class UserSampler:
    def __init__(self, sampler: Iterable[Any], gives_batches: bool) -> None:
        self.sampler, self.gives_batches = sampler, gives_batches
        self.drawn: Drawn | None = None
        self._parts: list[Any] = [sampler, getattr(sampler, "sampler", None)]
        if not isinstance(sampler, Iterable) or hasattr(sampler, "__next__"):
            raise ArgumentError(
                f"The sampler is a {type(sampler).__name__}, which cannot be iterated in each "
                "epoch. Pass a list, or an object with __iter__."
            )
        if any(getattr(part, "num_replicas", 1) != 1 for part in self._parts):
            raise ArgumentError(
                "The sampler already splits the data among ranks, so most samples would be lost. "
                "Pass one for the whole dataset, or only shuffle=True."
            )

    def draw(self, comm: Communicator, seed: int, epoch: int) -> Drawn:
        """Collective."""
        drawn, failure = Drawn(), None
        if comm.rank == 0:
            try:
                with seeded(derive_seed("sampler", seed, epoch)):
                    self._fill(drawn, epoch)
            except Exception as error:  # whatever it is, the other ranks must hear of it
                failure = error
        told = gather_json(comm, _LABEL, failure and f"{type(failure).__name__}: {failure}")[0]
        if failure is not None:
            raise failure
        if told is not None:
            raise MismatchError(f"The sampler failed on rank 0. {told}")
        return Drawn(*(gather_bytes(comm, _LABEL, part)[0] for part in drawn.parts()))

    def _fill(self, drawn: Drawn, epoch: int) -> None:
        for part in self._parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        limit = None if isinstance(self.sampler, Sized) else MOST_UNSIZED_INDICES
        if self.gives_batches:
            drawn.bounds.append(0)
        for batch in self.sampler if self.gives_batches else [self.sampler]:
            before = len(drawn.indices)
            try:
                drawn.indices.extend(itertools.islice(batch, limit))
            except TypeError as error:
                raise ArgumentError(
                    f"A sampler must give whole numbers, a batch_sampler lists of them: {error}"
                ) from error
            if self.gives_batches and len(drawn.indices) > before:
                drawn.bounds.append(len(drawn.indices))
            if limit is not None and len(drawn.indices) >= limit:
                raise ArgumentError(
                    f"The sampler has given {limit} indices and seems endless. Make it end after "
                    "an epoch; if it does, give it a __len__."
                )

    def state_dict(self, in_epoch: bool) -> dict[str, Any]:
        state: dict[str, Any] = {}
        if in_epoch and self.drawn is not None:
            state["drawn"] = self.drawn.parts()
        generator = self._generator()
        if isinstance(generator, np.random.Generator):
            state["numpy"] = json.dumps(generator.bit_generator.state, default=np.ndarray.tolist)
        elif hasattr(generator, "initial_seed"):
            state["torch"] = generator.get_state()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.drawn = Drawn(*state["drawn"]) if "drawn" in state else None
        generator = self._generator()
        if "numpy" in state and isinstance(generator, np.random.Generator):
            generator.bit_generator.state = json.loads(state["numpy"])
        elif "torch" in state and hasattr(generator, "initial_seed"):
            generator.set_state(state["torch"])

    def _generator(self) -> Any:
        generators = (getattr(part, "generator", None) for part in self._parts)
        return next((found for found in generators if found is not None), None)
