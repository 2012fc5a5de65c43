"""A communicator's ranks as stages times replicas, and how they agree and fail together."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from libddp._errors import ArgumentError, Error, MismatchError, PeerLostError, StateError
from libddp._exchange import exchange
from libddp._ext import Communicator

Result = TypeVar("Result")


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:2000]


def agree(
    comm: Communicator, prepare: Callable[[], tuple[Result, dict[str, Any], Any]]
) -> tuple[Result, list[Any]]:
    """Collective. Refuses on all ranks, harming nothing, what any rank's `prepare` refuses.

    That returns a result, what must be equal on all ranks, and a message for the others.
    """
    try:
        result, terms, message = prepare()
    except Exception as error:
        exchange(comm, "libddp pipeline", [describe(error)])
        raise
    offers = exchange(comm, "libddp pipeline", ["", terms, message])
    for rank, offer in enumerate(offers):
        if offer[0]:
            raise MismatchError(f"Rank {rank} cannot run its stage: {offer[0]}")
    for rank, (_, theirs, _) in enumerate(offers):
        for name, usual in offers[0][1].items():
            if theirs.get(name) != usual:
                raise MismatchError(
                    f"Rank {rank} has {name}={theirs.get(name)!r}, but rank 0 has {usual!r}. All "
                    "ranks of a pipeline must make the same calls with the same model and settings."
                )
    return result, [offer[2] for offer in offers]


def check_stages(comm: Communicator, stages: int) -> None:
    if type(stages) is not int or stages < 1 or comm.size % stages:
        raise ArgumentError(
            f"There are {stages!r} stages for {comm.size} ranks. The number of ranks must be a "
            "multiple of the number of stages."
        )


class Grid:
    """A stage's replicas are adjacent ranks, so that the larger traffic stays on one host."""

    def __init__(self, comm: Communicator, stages: int) -> None:
        self.comm = comm
        self.stages = stages
        self.replicas = comm.size // stages
        self.stage, self.replica = divmod(comm.rank, self.replicas)
        self.stage_comm = comm.split(self.replica)
        self.replica_comm = comm.split(self.stage)
        self._derived = [self.stage_comm, self.replica_comm]

    @property
    def is_first(self) -> bool:
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        return self.stage == self.stages - 1

    def rank_of(self, stage: int, replica: int | None = None) -> int:
        return stage * self.replicas + (self.replica if replica is None else replica)

    def name_of(self, rank: int) -> str:
        stage, replica = divmod(rank, self.replicas)
        of_replica = f" of replica {replica}" if self.replicas > 1 else ""
        return f"stage {stage}{of_replica} (rank {rank})"

    def among(self, stages: list[int]) -> Communicator:
        """Those stages of this replica, which all call this."""
        self._derived.append(self.stage_comm.subset(stages))
        return self._derived[-1]

    def agree(
        self, prepare: Callable[[], tuple[Result, dict[str, Any], Any]]
    ) -> tuple[Result, list[Any]]:
        """How every call starts."""
        if self.stage_comm.closed:
            raise StateError("The pipeline is closed. Make a new one.")
        try:
            return agree(self.comm, prepare)
        except PeerLostError:
            with self.failing_together():
                raise

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """Other ranks wait on communicators that have not failed, so the cause is passed on."""
        try:
            yield
        except BaseException as error:
            lost = self._lost_rank() if isinstance(error, PeerLostError) else None
            if lost is None:
                reason = f"{self.name_of(self.comm.rank)} stopped with {describe(error)}"
            else:
                reason = f"The pipeline has lost {self.name_of(lost)}: {error}"
            for comm in (*self._derived, self.comm):
                with contextlib.suppress(Error):
                    comm.abort(reason)
            if lost is not None:
                raise PeerLostError(reason) from error
            raise

    def _lost_rank(self) -> int | None:
        ranks = {self.comm.job_rank(rank): rank for rank in range(self.comm.size)}
        for comm in (*self._derived, self.comm):
            failure = comm.failure()
            if failure and failure.status == PeerLostError.status and failure.rank >= 0:
                return ranks[comm.job_rank(failure.rank)]
        return None

    def close(self) -> None:
        for comm in self._derived:
            comm.close()
