"""Keeps the ranks of one communicator at the same collective, whatever each of them is doing.

Every collective of a step is announced in a small exchange. A rank with nothing to compute (its
backward pass is over, it sits out, or it has run out of data) learns there what the others need,
and takes part with zeros.
"""

import contextlib
import json
import weakref
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from libddp import Communicator, Error, MismatchError

from ._device import CPU, cuda_device, stream_of
from ._wire import capsule_of, exchange, gather_tensor

_ANNOUNCEMENT = "libddp.torch step"
_OVERFLOW = "libddp.torch overflow"
_LAYER = "layer"
_VOTE = "vote"
_REQUEST = "request"
_WAITING = "waiting"


class Role(StrEnum):
    """Why a rank is at the end of a step."""

    ACTIVE = "active"
    RAISED = "raised"
    SITTING_OUT = "sitting out"
    JOINED = "joined"


class Member(Protocol):
    def end_step(self, roles: Sequence[Role]) -> Error | Warning | None:
        """Collective. Returns what all ranks agree to report; raises only if this one is lost."""


class Shareholder(Protocol):
    """A member that holds a part of an optimizer's state, and so is needed even while idle."""

    def serve(self, task: str, details: Any, ranks: Sequence[int]) -> None:
        """Collective. Takes part in what these ranks have requested."""


class Team:
    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self.members: weakref.WeakValueDictionary[int, Member] = weakref.WeakValueDictionary()
        self.gpu: torch.device | None = None  # a communicator has at most one
        self.backward_raised = False  # in the last pass, which was therefore dropped
        # While ranks are joined: a rank that took the latest step, and the models that they missed.
        self.ahead = 0
        self.missed: set[int] = set()
        self.join_objects: list[tuple[Any, ...]] = []
        self.join_optimizers: dict[int, torch.optim.Optimizer] = {}
        self.should_stop = False
        # By member: whether its gradients are unscaled in the fused pass. False is for good.
        self.unscales: dict[int, bool] = {}
        self.steps = 0
        # Orders the ranks' states: twice the last step taken here, and 1 more once it is applied.
        self.progress = 0
        self._next_number = 0

    def move_to(self, shrunk: Communicator) -> None:
        _teams.pop(id(self.comm), None)
        _teams[id(shrunk)] = self
        self.comm = shrunk
        self.backward_raised = False
        self.missed.clear()
        self.unscales.clear()

    def note_update(self) -> None:
        self.progress |= 1

    def add(self, member: Member) -> int:
        """Collective. Returns the number by which all ranks know the member."""
        number: int = max(exchange(self.comm, "libddp.torch.sync_gradients", self._next_number))
        self._next_number = number + 1
        self.members[number] = member
        return number

    def gather_for_layer(self, layer: str, values: Tensor) -> Tensor:
        """Stacks each rank's float64 vector; ranks with nothing to compute give zeros."""
        calls = self._announce([_LAYER, layer, len(values), values.is_cuda])
        return self._serve_layer(calls, values)

    def vote(
        self, ballot: Any, untouched: Mapping[int, bool], overflow: Tensor | None, is_own: bool
    ) -> dict[int, Any]:
        """Returns the ballots by rank, of those ranks that are in a scaler too.

        `untouched` says by member whether its gradients are still as its step left them.
        `overflow`, a flag on the GPU, gets the ranks' maximum if any says that it has its own.
        """
        calls = self._announce([_VOTE, ballot, list(untouched.items()), is_own], overflow)
        if any(call[0] == _LAYER for call in calls):
            self._serve_layer(calls, None)
        return {rank: call[1] for rank, call in enumerate(calls) if call[0] == _VOTE}

    def request(self, number: int, task: str, details: Any) -> list[int]:
        """Has the idle ranks serve a member's task. Returns the ranks that asked for it."""
        calls = self._announce([_REQUEST, number, task, details])
        return [rank for rank, call in enumerate(calls) if call[0] == _REQUEST]

    def wait_for_all(self) -> None:
        """Serves requests until all ranks are here."""
        self._announce([_WAITING])

    def _announce(self, own: list[Any], overflow: Tensor | None = None) -> list[Any]:
        calls = exchange(self.comm, _ANNOUNCEMENT, own)
        while any(call[0] in (_REQUEST, _WAITING) for call in calls):
            with self.abort_on_error():
                ranks = _requesters(calls)
                if not ranks or self.comm.rank in ranks:
                    return calls
                _, number, task, details = calls[ranks[0]]
                cast("Shareholder", self.member(number)).serve(task, details, ranks)
            calls = exchange(self.comm, _ANNOUNCEMENT, own)
        for call in calls:
            for number, is_untouched in call[2] if call[0] == _VOTE else ():
                self.unscales[number] = self.unscales.get(number, True) and is_untouched
        if self.comm.size > 1 and any(call[0] == _VOTE and call[3] for call in calls):
            if overflow is None:
                overflow = torch.zeros((), dtype=torch.float32, device=cuda_device(self.gpu))
            stream = stream_of(overflow.device)
            self.comm.allreduce(capsule_of(overflow), "max", label=_OVERFLOW, stream=stream)
        return calls

    def end_step(self, role: Role, numbers: Sequence[int]) -> list[Error | Warning] | None:
        """Ends the step of every model that any rank names. None means that all have joined."""
        while True:
            calls = self._announce([role, *numbers])
            if any(call[0] == _LAYER for call in calls):
                self._serve_layer(calls, None)
            elif all(call[0] != _VOTE for call in calls):
                break
        roles = [Role(call[0]) for call in calls]
        present = [rank for rank, other in enumerate(roles) if other is not Role.JOINED]
        if not present:
            return None
        stepping = sorted({number for call in calls for number in call[1:]})
        if len(present) < len(roles):
            self.ahead = present[0]
            self.missed.update(stepping)
        with self.abort_on_error():
            reports = [self.member(number).end_step(roles) for number in stepping]
        self.steps += 1
        if role is not Role.JOINED:
            self.progress = 2 * self.steps
        return [report for report in reports if report is not None]

    def member(self, number: int) -> Member:
        member = self.members.get(number)
        if member is None:
            raise MismatchError(
                f"Other ranks still train a model that rank {self.comm.rank} has deleted, or "
                "whose handle it has removed. Remove a handle on all ranks at the same step."
            )
        return member

    @contextlib.contextmanager
    def abort_on_error(self) -> Iterator[None]:
        """A rank that leaves a series of collectives halfway must not keep the others waiting."""
        try:
            yield
        except BaseException as error:
            with contextlib.suppress(Error):
                self.comm.abort(f"{type(error).__name__}: {error}")
            raise

    def _serve_layer(self, calls: list[Any], values: Tensor | None) -> Tensor:
        (first, call), *others = [(rank, c) for rank, c in enumerate(calls) if c[0] == _LAYER]
        with self.abort_on_error():
            for rank, other in others:
                if other != call:
                    raise MismatchError(
                        f"Rank {first} is in {call[1]} while rank {rank} is in {other[1]}. In "
                        "training mode all ranks must run the same SyncBatchNorm layers in the "
                        "same order; a rank with no samples for one passes an empty batch."
                    )
            if values is None:
                device = cuda_device(self.gpu) if call[3] else CPU
                values = torch.zeros(call[2], dtype=torch.float64, device=device)
            return gather_tensor(self.comm, "libddp.torch.SyncBatchNorm", values)


def _requesters(calls: Sequence[Any]) -> list[int]:
    """Fails unless the ranks that are busy all ask for the same."""
    ranks = [rank for rank, call in enumerate(calls) if call[0] == _REQUEST]
    first = ranks[0] if ranks else next(r for r, call in enumerate(calls) if call[0] == _WAITING)
    idle = (_WAITING, Role.JOINED) if ranks else (_WAITING,)
    for rank, call in enumerate(calls):
        if call[0] in idle or json.dumps(call) == json.dumps(calls[first]):
            continue
        if call[:3] == calls[first][:3]:
            raise MismatchError(
                f"Ranks {first} and {rank} differ in the settings or the parameters of {call[2]}. "
                "Give all ranks the same, the learning rate included."
            )
        raise MismatchError(
            f"Rank {first} is in {_activity(calls[first])} while rank {rank} is in "
            f"{_activity(call)}. With the optimizer's state spread, all ranks must make that call."
        )
    return ranks


def _activity(call: Any) -> str:
    others = {_WAITING: "broadcast_state()", _VOTE: "a GradScaler", _LAYER: "a SyncBatchNorm"}
    return call[2] if call[0] == _REQUEST else others.get(call[0], "a step")


# A team holds its communicator, so the key cannot be reused while the entry exists.
_teams: weakref.WeakValueDictionary[int, Team] = weakref.WeakValueDictionary()


def team_of(comm: Communicator) -> Team:
    return _teams.setdefault(id(comm), Team(comm))
