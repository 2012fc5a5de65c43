"""sync_gradients and its handle."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any, SupportsFloat, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import libddp
from libddp import ArgumentError, Communicator, StateError, UnsupportedError
from libddp._strategies import StrategyName

from . import _backward, _internals, _process_hooks, _recovery
from ._buckets import BucketOptions, Reduce
from ._inventory import parameters_of
from ._replica import Replica, Step, end_steps, report
from ._spread import AsynchronousReplica, SpreadReplica
from ._state import Model, Stateful, require_stateful, send_state
from ._team import Role, Team, team_of
from ._wire import exchange, stored_bytes


def sync_gradients(
    model: nn.Module,
    *,
    strategy: StrategyName = "allreduce",
    optimizer: Optimizer | None = None,
    staleness: int | None = 0,
    comm: Communicator | None = None,
    overlap: bool = True,
    sync_buffers: bool = True,
    bucket_bytes: int | None = None,
    check_drift: bool = True,
    compression: torch.dtype | None = None,
    error_feedback: bool = False,
    reduce: Reduce | None = None,
) -> "GradientSync":
    """Makes `backward()` leave the mean of all ranks' gradients in the model. All ranks call it.

    The model is hooked in place and gets rank 0's parameters and buffers. The hooks stay for as
    long as the model lives, whether or not the handle is kept.

    Args:
        strategy: With "sharded" (ZeRO stage 1), "sharded_gradients" (stage 2) or
            "parameter_server", the optimizer's state is spread over the ranks or the servers, and
            `.grad` cannot be read. With "byteps", servers sum the gradients.
        optimizer: The one that steps the model. Only the strategies that spread it need it.
        staleness: By how many updates a parameter server's worker may be ahead of the slowest.
            None sets no bound.
        comm: The default is `libddp.world()`.
        overlap: Whether buckets are reduced while the backward pass still runs.
        sync_buffers: Whether buffers are made equal, now and after each step.
        bucket_bytes: The default is `LIBDDP_BUCKET_BYTES`.
        check_drift: Whether each step compares a sample of the parameters between the ranks.
        compression: Float32 gradients travel between hosts or GPUs in this 16-bit dtype.
        error_feedback: Whether what compression rounds away is added to the next step.
        reduce: `reduce(bucket, comm)` replaces a flat tensor with its sum over the ranks, in place
            of libddp's reduction. It runs on a thread and a communicator of its own.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentError(
            f"sync_gradients takes a torch.nn.Module, not a {type(model).__name__}."
        )
    options = BucketOptions(bucket_bytes, compression, error_feedback, reduce, strategy, staleness)
    options.check()
    comm = libddp.world() if comm is None else comm
    settings: dict[str, Any] = {
        "overlap": overlap,
        "sync_buffers": sync_buffers,
        "options": options,
        "check_drift": check_drift,
    }
    if not options.spreads_optimizer:
        replica = Replica(model, team_of(comm), **settings)
    elif not isinstance(optimizer, Optimizer):
        raise ArgumentError(
            f"strategy={strategy!r} spreads the optimizer, but optimizer is {optimizer!r:.80}. "
            "Pass the one torch.optim.Optimizer that steps this model. For several, call "
            "sync_gradients on the part of the model that each steps."
        )
    elif staleness == 0:
        replica = SpreadReplica(model, team_of(comm), optimizer, **settings)
    else:
        replica = AsynchronousReplica(model, comm, optimizer, **settings)
    _process_hooks.install()
    return GradientSync(replica)


class GradientSync:
    """The handle that sync_gradients returns."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._removed = False

    @property
    def last_step(self) -> Step | None:
        """How the last step ended; None before the first."""
        return self._replica.last_step

    @property
    def comm(self) -> Communicator:
        """The model's communicator, which `recover` replaces."""
        return self._replica.comm

    @property
    def should_stop(self) -> bool:
        """Whether a rank has requested a stop. It turns true on all ranks in the same step."""
        return self._replica.team.should_stop

    @property
    def state_bytes(self) -> int:
        """This rank's memory for the state of an optimizer that is spread; otherwise 0."""
        replica = self._replica
        is_spread = isinstance(replica, SpreadReplica) and not self._removed
        return cast("SpreadReplica", replica).spread.updater.state_bytes if is_spread else 0

    @property
    def lost_workers(self) -> tuple[int, ...]:
        """With staleness, the ranks that have died while the others trained on."""
        replica = self._replica
        return replica.lost_workers if isinstance(replica, AsynchronousReplica) else ()

    def settle(self) -> None:
        """With staleness: waits for all living workers, and makes their models equal.

        Call it before any collective, validation or checkpoint. Otherwise it does nothing.
        """
        replica = self._between_passes("settle")
        if isinstance(replica, AsynchronousReplica):
            replica.settle()

    @_internals.never_compiled
    def set_weight(self, weight: SupportsFloat) -> None:
        """Sets this rank's weight: the number of samples or tokens that its loss is a mean of.

        It holds until the next call or the end of the step; the default is 1. Called before each
        micro-batch, it makes the step equal one large batch. Weight 0 leaves a batch out.
        """
        replica = self._between_passes("set_weight")
        try:
            value = float(weight)
        except (TypeError, ValueError, RuntimeError):
            value = math.nan
        if not 0 <= value < math.inf or isinstance(weight, str):
            raise ArgumentError(f"The weight is {weight!r}; it must be a finite number, 0 or more.")
        accumulating = replica.weight.accumulating
        replica.weight.set(value, parameters_of(replica.model.modules()) if accumulating else {})

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in this block only accumulate. The next one outside ends the step."""
        replica = self._between_passes("no_sync")
        before, replica.syncing = replica.syncing, False
        try:
            yield
        finally:
            if _internals.backward_id() == -1:
                _backward.settle()
            replica.syncing = before

    @_internals.never_compiled
    def sit_out(self) -> None:
        """Stands in for one `backward()`, with weight 0, and receives the others' gradients.

        Step the optimizer afterwards as usual. One call covers all models in that backward pass.
        """
        replica = self._between_passes("sit_out")
        if not replica.syncing:
            raise StateError(
                "sit_out() ends a step, so it cannot be called under no_sync(). To leave one "
                "micro-batch out, call set_weight(0) before its backward pass."
            )
        replica.team.backward_raised = False
        report(replica.team.end_step(Role.SITTING_OUT, [replica.number]) or ())

    @_internals.never_compiled
    def drop_step(self) -> None:
        """Drops the step on all ranks. Call it where an error of forward or backward is caught.

        It does nothing if the backward pass that just raised has dropped the step by itself.
        """
        replica = self._between_passes("drop_step")
        if not replica.team.backward_raised:
            end_steps([replica], raised=True)
        replica.team.backward_raised = False

    @contextlib.contextmanager
    def join(self, *objects: Stateful | dict[Any, Any]) -> Iterator[None]:
        """Lets the ranks run different numbers of steps in this block.

        A rank that reaches the end adds weight 0 to the others' steps until all are done. Then it
        gets the state of the models and of `objects`: pass every optimizer and scheduler that
        the block steps. One join covers all models on the communicator. With staleness, the block
        only ends with `settle()`.
        """
        team = self._between_passes("join").team
        require_stateful(objects)
        if isinstance(self._replica, AsynchronousReplica):
            yield
            self.settle()
            return
        team.join_objects.append(objects)
        try:
            yield
            _backward.settle()
            while (reports := team.end_step(Role.JOINED, [])) is not None:
                report(reports)
            if team.missed:
                _catch_up(team)
        finally:
            team.join_objects.pop()
            team.missed.clear()
            if not team.join_objects:
                team.join_optimizers.clear()

    def check_replicas(self) -> None:
        """Compares every byte of the parameters between the ranks. All ranks call it.

        If one differs, all get a MismatchError that names it and a rank, and training may go on.
        """
        replica = self._between_passes("check_replicas")
        parameters = parameters_of(replica.model.modules())
        replica.comm.check_replicas({name: stored_bytes(p) for name, p in parameters.items()})

    def residuals(self) -> dict[str, Tensor]:
        """A copy of error feedback's residuals, for a checkpoint. Each rank has its own."""
        return self._between_passes("residuals").buckets.save_residuals()

    def load_residuals(self, residuals: Mapping[str, Tensor]) -> None:
        """Takes what `residuals()` gave on this rank."""
        self._between_passes("load_residuals").buckets.load_residuals(residuals)

    def recover(self, *objects: Stateful | dict[Any, Any], timeout: float | None = None) -> None:
        """Goes on with the ranks that call this, after a failure such as PeerLostError.

        They shrink the communicator, and take the state of the models and of `objects` from the
        survivor that is furthest ahead: pass every optimizer and scheduler, and a dict with your
        place in the data. Gradients are cleared. One call covers all models on the communicator.
        A rank that is alive is awaited for `timeout` seconds.
        """
        require_stateful(objects)
        if _internals.backward_id() == -1:
            with contextlib.suppress(libddp.Error):  # the failure that this call answers
                _backward.settle()
        team = self._between_passes("recover").team
        if any(isinstance(member, SpreadReplica) for member in team.members.values()):
            raise UnsupportedError(
                "recover() cannot restore an optimizer whose state was spread over the job. Call "
                "remove(), comm.shrink() and sync_gradients again, and load a checkpoint."
            )
        _recovery.recover(team, objects, timeout)

    def remove(self) -> None:
        """Makes the model a plain one again. Its gradients stay valid. Does not communicate.

        But if the optimizer is spread, all ranks call it: each gets the whole state back, and
        every `.grad` is None.
        """
        if not self._removed:
            replica = self._between_passes("remove")
            self._removed = True
            try:
                replica.remove()
            finally:
                _process_hooks.uninstall_if_unused()

    def _between_passes(self, method: str) -> Replica:
        if self._removed:
            raise StateError(f"{method}() was called after remove(). Call sync_gradients again.")
        if _internals.backward_id() == -1:
            _backward.settle()
        elif self._replica.backward is not None:
            raise StateError(f"{method}() was called during a backward pass. Call it before.")
        return self._replica


def _catch_up(team: Team) -> None:
    """Gives the ranks that joined early what the last rank has learned since."""
    replicas = [cast("Replica", team.member(number)) for number in sorted(team.missed)]
    models = [replica.model.modules() for replica in replicas]
    objects = list({id(o): o for passed in team.join_objects for o in passed}.values())
    trained = {id(parameter) for model in models for parameter in parameters_of(model).values()}
    forgotten = [
        type(optimizer).__name__
        for optimizer in team.join_optimizers.values()
        if not any(optimizer is found for found in objects)
        and any(state and id(parameter) in trained for parameter, state in optimizer.state.items())
    ]
    if forgotten := exchange(team.comm, "libddp.torch join", forgotten)[team.ahead]:
        raise StateError(
            f"Ranks that ran out of data have missed steps of the optimizer {forgotten[0]}. "
            "Pass it to join(), which then sends its state."
        )
    followed = [Model(m, r.sync_buffers) for m, r in zip(models, replicas, strict=True)]
    send_state(team.comm, team.ahead, objects, followed)
    team.progress = 2 * team.steps + 1
