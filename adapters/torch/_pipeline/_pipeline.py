"""The Pipeline class."""

import contextlib
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import libddp
from libddp import ArgumentError, Communicator, Error, MismatchError, StateError, Statistics
from libddp.pipeline import Schedule
from libddp.pipeline._grid import Grid, agree, check_stages
from libddp.pipeline._runner import Batch, Runner, Tally, check_settings

from .. import _codec, _internals, _tensors
from .._device import CPU, cuda_device
from .._grad_scaler import GradScaler
from .._inventory import gpu_of, value_specs
from .._reduced import gradients_of
from .._state import send_state
from .._sync import sync_gradients
from .._team import Role
from .._weight import StepWeight
from ._batches import concatenate, samples_in
from ._passes import LossFunction, TensorAllocator, TorchPasses
from ._split import leaving_no_trace, read_stages
from ._ties import Ties, find_ties, refuse_aliases
from ._whole_state import WholeState


class Pipeline:
    """Trains a sequential model whose layers are spread over the ranks.

    Every rank builds the whole model and makes the same calls. It keeps only its own stage, so the
    other layers may be on the device "meta". Ranks beyond the number of stages form further
    replicas of the pipeline, which train data-parallel.

    Args:
        model: A Sequential, which `split_sequential` cuts, or a list of its slices.
        loss_fn: `loss_fn(outputs, targets)` gives a micro-batch's mean loss. If that is no mean
            over its samples, it returns `(loss, weight)`, such as with the number of tokens.
        micro_batches: A batch is cut into at most that many.
        stages: The default is one for each rank.
        schedule: "1f1b" or "gpipe".
        sample: Inputs with which to check now that the stages fit each other.
        device: Where this rank's stage is moved. The default leaves it where it is.
        comm: The default is `libddp.world()`.
        sync_options: For `sync_gradients` between the replicas, such as `compression`.

    Attributes:
        module: This rank's layers, under the model's names.
        stage, stages, replica, replicas: This rank's place. Deal the data out by replica.
        stage_comm: The stages of this replica.
        replica_comm: The replicas of this stage.
        last_weight: The samples or tokens behind the last loss, over all replicas.
    """

    def __init__(
        self,
        model: nn.Sequential | Sequence[nn.Sequential],
        loss_fn: LossFunction | None = None,
        *,
        micro_batches: int,
        stages: int | None = None,
        schedule: Schedule = "1f1b",
        sample: Any = None,
        device: torch.device | str | None = None,
        comm: Communicator | None = None,
        **sync_options: Any,
    ) -> None:
        self.comm = comm = libddp.world() if comm is None else comm

        def prepare() -> tuple[Any, dict[str, Any], list[Any]]:
            check_settings(schedule, micro_batches)
            _check_loss(loss_fn)
            _check_sync_options(sync_options)
            parts = read_stages(model, stages, comm.size)
            check_stages(comm, len(parts))
            refuse_aliases(parts)
            ties = [find_ties(parts, nn.Module.named_parameters)]
            ties.append(find_ties(parts, nn.Module.named_buffers))
            own = parts[comm.rank * len(parts) // comm.size]
            terms = {
                "schedule": schedule,
                "micro_batches": micro_batches,
                "layers by stage": [len(part) for part in parts],
                "tied tensors": ties,
                "a checksum of the parameters' shapes": _checksum(parts),
            }
            place = _place(own, device)
            return (parts, ties, place), terms, [sample is not None, place.type, _has_weights(own)]

        (parts, ties, self.device), offers = agree(comm, prepare)
        if any(kind == "cuda" for _, kind, _ in offers):
            self.device = _require_gpus(self.device, offers)
        self._grid = grid = Grid(comm, len(parts))
        self.stage, self.stages = grid.stage, grid.stages
        self.replica, self.replicas = grid.replica, grid.replicas
        self.stage_comm, self.replica_comm = grid.stage_comm, grid.replica_comm
        self.module: nn.Sequential = parts[grid.stage]
        self.last_weight = 0.0
        self._loss_fn = loss_fn
        self._schedule = schedule
        self._tally: Tally | None = None  # while a step accumulates
        self._runner = Runner(grid, TensorAllocator(self.device), micro_batches)
        self._whole = WholeState(grid, parts)
        self._sync = None
        with grid.failing_together():
            if self.device.type == "cuda":
                grid.stage_comm.attach_device(self.device.index)
            if grid.replicas > 1:
                self._sync = sync_gradients(self.module, comm=grid.replica_comm, **sync_options)
            self._ties = Ties(grid, parts, *ties)
        if any(has_sample for has_sample, *_ in offers):
            try:
                with leaving_no_trace(self.module):
                    self._forward_only("check", sample, None, None)[0].end(failure=MismatchError)
            except BaseException:
                self.close()
                raise

    def parameters(self) -> Iterator[nn.Parameter]:
        """This stage's. An optimizer may be given these, or the whole model's."""
        return self.module.parameters()

    @_internals.never_compiled
    def step(
        self,
        inputs: Any,
        targets: Any = None,
        *,
        accumulate: bool = False,
        scaler: GradScaler | None = None,
    ) -> float:
        """Replaces each `.grad` with the gradient of the mean loss over all replicas' batches.

        Returns that loss, which is NaN if no replica had a batch. Only the first stage reads
        `inputs` and only the last `targets`; a replica without a batch passes None for both.

        With `accumulate`, the step goes on in the next call, and all its batches count as one.
        The `scaler` scales the loss, and from now on all stages skip an update together.

        If a stage raises, it gets its exception and the others get StepCancelled. Every `.grad`
        is then None, and the next step may begin.
        """

        def count() -> tuple[int | None, int | None]:
            self._require_loss()
            self._adopt(scaler)
            return self._count(inputs, targets)

        call = f"step(accumulate={bool(accumulate)}, scaled={bool(scaler and scaler.is_enabled())})"
        rows = self._runner.begin(call, count)
        if self._tally is None:
            self.module.zero_grad()
            if self._sync is not None:  # or a pass that raised while accumulating would still count
                self._sync._replica.weight = StepWeight()
        tally, self._tally = self._tally or Tally(), None
        passes = TorchPasses(self.module, self.device, inputs, targets, self._loss_fn, scaler)
        check_ties = self._ties.watch()
        with torch.enable_grad(), self._sync.no_sync() if self._sync else contextlib.nullcontext():
            batch = self._runner.run(self._schedule, rows, passes, tally)
        batch.attempt(check_ties)
        try:
            if not accumulate:
                with self._grid.failing_together():
                    self._average(tally, batch)
            outcome = batch.end(self._ties.with_gradients())
        except Exception:
            self.module.zero_grad()
            raise
        if accumulate:
            self._tally = tally
        else:
            with self._grid.failing_together():
                self._ties.sum_gradients(outcome.messages)
        self.last_weight = outcome.weight
        return outcome.loss

    def _average(self, tally: Tally, batch: Batch) -> None:
        """After the last send, so that it overlaps the earlier stages' backward passes."""
        if not math.isclose(tally.to_mean, 1, rel_tol=1e-15) and not batch.has_failed:
            gradients = [p.grad for p in self.module.parameters() if p.grad is not None]
            if gradients:
                with torch.no_grad():
                    _internals.multiply_all(gradients, tally.to_mean)
        if self._sync is None:
            return
        self._sync.set_weight(tally.weight)
        replica = self._sync._replica
        role = Role.RAISED if batch.has_failed else Role.ACTIVE
        for report in replica.team.end_step(role, [replica.number]) or ():
            if isinstance(report, Error):  # a warning is of a dropped step, which raises anyway
                raise report

    @_internals.never_compiled
    def evaluate(self, inputs: Any, targets: Any = None) -> float:
        """As `step`, but with forward passes alone. Call the model's `eval()` yourself."""
        outcome = self._forward_only("evaluate", inputs, targets, self._loss_fn)[0].end()
        self.last_weight = outcome.weight
        return outcome.loss

    @_internals.never_compiled
    def predict(self, inputs: Any, *, everywhere: bool = False) -> Any:
        """The model's outputs for this replica's inputs, or None if there are none.

        Only the last stage gets them, unless `everywhere` is true.
        """
        batch, passes = self._forward_only(f"predict({everywhere=})", inputs, None, None)
        held = {"outputs": None}

        def join() -> None:
            held["outputs"] = concatenate(passes.outputs)
            if everywhere:  # so that what cannot travel is refused on all ranks
                _codec.encode(held["outputs"], "The model's output", [])

        if passes.outputs:
            batch.attempt(join)
        batch.end()
        if everywhere:
            with self._grid.failing_together():
                send_state(self.stage_comm, self.stages - 1, [held])
        return held["outputs"]

    def _forward_only(
        self, call: str, inputs: Any, targets: Any, loss_fn: LossFunction | None
    ) -> tuple[Batch, TorchPasses]:
        def count() -> tuple[int | None, int | None]:
            if call == "evaluate":
                self._require_loss()
            return self._count(inputs, targets)

        rows = self._runner.begin(call, count)
        passes = TorchPasses(self.module, self.device, inputs, targets, loss_fn)
        with torch.no_grad():
            return self._runner.run("forward", rows, passes, Tally()), passes

    def _count(self, inputs: Any, targets: Any) -> tuple[int | None, int | None]:
        return (
            samples_in("inputs", inputs) if self._grid.is_first else None,
            samples_in("targets", targets) if self._grid.is_last else None,
        )

    def _require_loss(self) -> None:
        if self._loss_fn is None and self._grid.is_last:
            raise StateError("The pipeline has no loss. Give loss_fn to its constructor.")

    def _adopt(self, scaler: GradScaler | None) -> None:
        if scaler is None or not scaler.is_enabled():
            return
        if not isinstance(scaler, GradScaler) or scaler._comm not in (None, self.comm):
            raise ArgumentError(
                "With this scaler each stage would skip updates by itself. Pass a "
                "libddp.torch.GradScaler with no comm, or with the pipeline's."
            )
        scaler._comm = self.comm

    @_internals.never_compiled
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """As libddp.torch.clip_grad_norm_, by the norm of the whole model. All ranks call it."""
        if float(norm_type) not in (2, math.inf) or not float(max_norm) >= 0:
            raise ArgumentError(
                f"max_norm is {max_norm!r} and norm_type {norm_type!r}. Pass a limit of 0 or more, "
                "and the norm 2 or inf."
            )
        gradients = gradients_of(dict(self.module.named_parameters()))
        repeated = self._ties.repeated()
        counted = {name: gradient for name, gradient in gradients.items() if name not in repeated}
        with self._grid.failing_together():
            own = _tensors.measure(counted) if counted else Statistics()
            found = self.stage_comm.combine_statistics(own)
        norm = found.norm if float(norm_type) == 2 else found.max_abs
        if gradients and norm + 1e-6 > max_norm:
            _tensors.clip(gradients, float(max_norm), found, float(norm_type))
        return torch.tensor(norm, dtype=torch.float64, device=CPU)

    def state_dict(self, root: int | None = None) -> dict[str, Any]:
        """A copy on the CPU of what the plain model's state_dict() would give. All ranks call it.

        With a `root`, the other ranks get an empty dict.
        """
        return self._whole.gather_model(root)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes this stage's part of the whole model's state. It does not communicate."""
        self._whole.load_model(state)

    def optimizer_state_dict(self, optimizer: Optimizer, root: int | None = None) -> dict[str, Any]:
        """As `state_dict`, for all stages' optimizers, which have the same groups.

        It has the form of torch's, with the parameters' names in place of their numbers.
        """
        return self._whole.gather_optimizer(optimizer, root)

    def load_optimizer_state_dict(self, optimizer: Optimizer, state: Mapping[str, Any]) -> None:
        """Takes what `optimizer_state_dict` gave, at any number of stages. It is local."""
        self._whole.load_optimizer(optimizer, state)

    def close(self) -> None:
        """Makes the layers plain ones again, and closes the communicators that were derived."""
        if self._sync is not None:
            self._sync.remove()
        self._grid.close()


def _check_loss(loss_fn: LossFunction | None) -> None:
    if loss_fn is not None and not callable(loss_fn):
        raise ArgumentError(f"loss_fn is a {type(loss_fn).__name__}. Pass a function.")
    if isinstance(loss_fn, nn.Module) and any(p.requires_grad for p in loss_fn.parameters()):
        raise ArgumentError("The loss has trainable parameters. Move them to the last layer.")


def _check_sync_options(options: Mapping[str, Any]) -> None:
    known = "sync_buffers", "bucket_bytes", "check_drift", "compression", "error_feedback", "reduce"
    for name in options:
        if name not in known:
            raise ArgumentError(
                f"Pipeline has no option '{name}'. Of sync_gradients it takes {', '.join(known)}."
            )


def _checksum(parts: Sequence[nn.Sequential]) -> int:
    shapes = [
        (name, tuple(p.shape), p.dtype) for part in parts for name, p in part.named_parameters()
    ]
    return zlib.crc32(repr(shapes).encode())


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _place(module: nn.Module, device: torch.device | str | None) -> torch.device:
    """Moves the stage if asked to, and finds its device."""
    if device is not None:
        module.to(device)
    parameters: dict[str, Tensor] = dict(module.named_parameters())
    value_specs(parameters)  # refuses those that are lazy or on "meta"
    asked = CPU if device is None else torch.empty(0, device=device).device
    return gpu_of(parameters) or asked


def _require_gpus(own: torch.device, offers: Sequence[Any]) -> torch.device:
    """A stage with no parameters follows the others."""
    for rank, (_, kind, has_weights) in enumerate(offers):
        if kind != "cuda" and has_weights:
            raise MismatchError(
                f"The stage of rank {rank} is on the CPU, but others are on GPUs. Pass device= on "
                "all ranks."
            )
    return cuda_device(own if own.type == "cuda" else None)
