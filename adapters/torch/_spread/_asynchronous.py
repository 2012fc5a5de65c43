"""A worker of a parameter server that does not wait for the others in a step."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from libddp import Communicator, Error, UnsupportedError

from .._backward import BackwardPass
from .._batch_norm import SyncBatchNorm
from .._replica import Status
from .._team import Role, Team
from .._wire import broadcast_tensors
from ._holding import note_writes
from ._replica import SpreadReplica


class _LoneTeam(Team):
    """Agrees on nothing, since any exchange would make the fastest worker wait for the slowest."""

    def end_step(self, role: Role, numbers: Sequence[int]) -> list[Error | Warning] | None:
        with self.abort_on_error():
            reports = [self.member(n).end_step([role] * self.comm.size) for n in numbers]
        return [report for report in reports if report is not None]

    def vote(
        self, ballot: Any, untouched: Mapping[int, bool], overflow: Tensor | None, is_own: bool
    ) -> dict[int, Any]:
        return {}

    def request(self, number: int, task: str, details: Any) -> list[int]:
        return list(range(self.comm.size))


class AsynchronousReplica(SpreadReplica):
    def __init__(
        self, model: nn.Module, comm: Communicator, optimizer: Optimizer, **options: Any
    ) -> None:
        super().__init__(model, _LoneTeam(comm), optimizer, **options | {"check_drift": False})

    def _check_start(self, parameters: dict[str, Tensor]) -> None:
        super()._check_start(parameters)
        for prefix, module in self.model.modules():
            if isinstance(module, SyncBatchNorm):
                raise UnsupportedError(
                    f"'{prefix[:-1]}' is a SyncBatchNorm, which makes all workers wait for each "
                    "other. Use a plain BatchNorm, or staleness=0."
                )

    @property
    def lost_workers(self) -> tuple[int, ...]:
        buckets = self.spread.buckets
        return tuple(buckets.set.lost_workers) if buckets.held else ()

    def _enter(self, backward: BackwardPass, arriving: Tensor) -> bool:
        if not self.spread.buckets.begun:
            self._send_own_changes()
        return super()._enter(backward, arriving)

    def _send_own_changes(self) -> None:
        self.spread.changes.note(self.spread.buckets.reclaim())
        if changed := self.spread.changes.found():
            self.spread.send_parameters(changed)

    def _end_step(self, roles: Sequence[Role]) -> Error | Warning | None:
        role, buckets = roles[self.comm.rank], self.spread.buckets
        parameters = self._parameters or self.scan()
        if not buckets.begun:
            self._send_own_changes()
        status, loose = self._status(role, parameters, {})
        if status.failed or status.changed:
            buckets.cancel()
            self._drop(parameters)
            if not status.changed:
                return None
            return UnsupportedError(
                "The model has changed, which workers that are not in step cannot follow. Call "
                "remove() on all of them first, and sync_gradients again afterwards."
            )
        statuses = [Status(spread=status.spread)] * self.comm.size
        statuses[self.comm.rank] = status
        self._reduce(role, parameters, loose, statuses)
        return None

    def settle(self) -> None:
        buckets = self.spread.buckets
        if buckets.held:
            self._send_own_changes()
            buckets.set.settle()
            note_writes(buckets.held.values())
            self.spread.changes.forget()
        # With a rank lost, the communicator can run no collective.
        if not self.lost_workers:
            broadcast_tensors(self.comm, "libddp.torch buffers", [*self._buffers().values()], 0)

    def _give_state_back(self) -> None:
        if self.comm.failure() is None:
            self.settle()
        super()._give_state_back()
