"""Steps that all ranks take together, and in which all fail if one does."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from libddp import Communicator, MismatchError

from .._messages import gather_json
from ._errors import CheckpointError, describe


class Ranks:
    def __init__(self, comm: Communicator, verb: str) -> None:
        self.comm, self.rank, self.size = comm, comm.rank, comm.size
        self.label = f"libddp checkpoint {verb}"
        self.failure = f"Cannot {verb} a checkpoint."
        """How an error begins."""

    def meet(self, same: Mapping[str, Any], own: Any = None) -> list[Any]:
        """The first exchange, and the only one with a deadline. Gives each rank's `own`."""
        offers = gather_json(self.comm, self.label, [same, own])
        first = offers[0][0]
        for rank, (other, _) in enumerate(offers):
            for name in first:
                if other[name] != first[name]:
                    raise MismatchError(
                        f"{self.failure} Rank 0 passed {name} {first[name]!r}, but rank {rank} "
                        f"passed {other[name]!r}. All ranks must pass the same."
                    )
        return [own for _, own in offers]

    def each(self, work: Callable[[], Any]) -> list[Any]:
        """Gives every rank's result, as JSON carries it. Waits for any rank that lives."""
        try:
            outcome = [None, work()]
        except Exception as error:  # whatever it is, the other ranks must hear of it
            failures = self._exchange([describe(error), None])
            raise self._error(failures) from error
        outcomes = self._exchange(outcome)
        if any(failure is not None for failure, _ in outcomes):
            raise self._error(outcomes)
        return [result for _, result in outcomes]

    def broadcast(self, data: Any, root: int) -> None:
        self.comm.broadcast(data, root, timeout=math.inf, label=self.label)

    def _exchange(self, outcome: list[Any]) -> list[Any]:
        self.comm.barrier(timeout=math.inf, label=self.label)
        return gather_json(self.comm, self.label, outcome)

    def _error(self, outcomes: list[Any]) -> CheckpointError:
        failures = [(rank, text) for rank, (text, _) in enumerate(outcomes) if text is not None]
        rank, text = failures[0]
        where = "" if len(failures) == self.size else f" On rank {rank}:"
        return CheckpointError(f"{self.failure}{where} {text}")
