"""Takes one batch through a stage by the core's schedule, for any framework.

A stage whose pass raises goes on with its messages, and marks them as failed. So all stages reach
the end of the schedule, where every rank learns who raised, and the next batch can follow.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from libddp._errors import ArgumentError, Error, MismatchError, StepCancelled
from libddp._exchange import exchange
from libddp.pipeline import Action, Schedule, schedule, split_batch

from ._channel import Allocator, Parcel, Receiver, Sender, pack_header
from ._grid import Grid, describe

_FAILED = "failed"
_NOTHING = Parcel(None)
_actions = functools.lru_cache(maxsize=64)(schedule)


class Passes(Protocol):
    """A framework's side of one batch. Only the first stage gets None for its activations."""

    def forward(self, index: int, rows: slice, activations: Parcel | None) -> Parcel:
        """On every stage but the last."""

    def finish(self, index: int, rows: slice, activations: Parcel | None) -> float:
        """The last stage's forward pass. Returns the weight of its loss."""

    def backward(self, index: int, gradients: Parcel | float) -> Parcel:
        """The last stage gets the factor of its loss, which is 0 to leave the micro-batch out."""

    def loss_sum(self) -> float:
        """On the last stage: of each loss times its weight."""

    def describe_inputs(self, rows: slice, activations: Parcel | None) -> str: ...


class Tally:
    """Gradients are held as sum(weight * gradient) / unit, over all batches of a step.

    The unit is the first batch's expected weight. That is exact if weights count samples, and
    the sum then needs no second pass to become the mean.
    """

    def __init__(self) -> None:
        self.unit = 0.0
        self.weight = 0.0

    def add(self, weight: float, samples: int, batch_samples: int) -> float:
        """Returns the factor for that micro-batch's loss."""
        self.unit = self.unit or weight * batch_samples / samples
        self.weight += weight
        return weight / self.unit if weight else 0.0

    @property
    def to_mean(self) -> float:
        return self.unit / self.weight if self.weight else 1.0


class Outcome(NamedTuple):
    """The same on all ranks."""

    loss: float
    weight: float
    messages: list[Any]


def check_settings(kind: Schedule, micro_batches: int) -> None:
    if kind not in ("1f1b", "gpipe"):
        raise ArgumentError(f"The schedule is {kind!r}. Pass '1f1b' or 'gpipe'.")
    split_batch(0, micro_batches)


def read_weight(weight: Any) -> float:
    try:
        value = math.nan if isinstance(weight, str) else float(weight)
    except (TypeError, ValueError, RuntimeError):
        value = math.nan
    if not 0 <= value < math.inf:
        raise ArgumentError(
            f"The loss has the weight {weight!r}. Return the loss alone, or with the number of "
            "samples or tokens that it is a mean of."
        )
    return value


def count_rows(what: str, shapes: Sequence[Sequence[int]]) -> int | None:
    """The samples in the arrays of a batch, or None if it has none to split."""
    lengths = sorted({shape[0] for shape in shapes if shape})
    if len(lengths) > 1:
        raise ArgumentError(
            f"The {what} have the lengths {lengths}. Micro-batches are cut along the first "
            "dimension, which must count the samples in every array."
        )
    return lengths[0] if lengths else None


class Runner:
    def __init__(self, grid: Grid, allocator: Allocator, micro_batches: int) -> None:
        self.grid = grid
        self._micro_batches = micro_batches
        before, after = (grid.stage_comm, grid.stage - 1), (grid.stage_comm, grid.stage + 1)
        self.activations_in = Receiver(*before, allocator)
        self.activations_out = Sender(*after, allocator)
        self.gradients_in = Receiver(*after, allocator)
        self.gradients_out = Sender(*before, allocator)

    def begin(self, call: str, count: Callable[[], tuple[int | None, int | None]]) -> list[slice]:
        """Collective. `count` gives the rows of the inputs and targets that this stage uses."""
        grid = self.grid
        _, rows = grid.agree(lambda: (None, {"call": call}, count()))
        for replica in range(grid.replicas):
            first, last = grid.rank_of(0, replica), grid.rank_of(grid.stages - 1, replica)
            inputs, targets = rows[first][0] or 0, rows[last][1]
            if targets is not None and inputs != targets:
                raise MismatchError(
                    f"There are {inputs} inputs on {grid.name_of(first)}, but {targets} targets on "
                    f"{grid.name_of(last)}. Give both the same batch."
                )
        return split_batch(rows[grid.rank_of(0)][0] or 0, self._micro_batches)

    def run(self, kind: Schedule, rows: list[slice], passes: Passes, tally: Tally) -> "Batch":
        batch = Batch(self, rows, passes, tally, is_training=kind != "forward")
        with self.grid.failing_together():
            for action, index in _actions(kind, self.grid.stages, self.grid.stage, len(rows)):
                batch.take(action, index)
            for end in (
                self.activations_in,
                self.activations_out,
                self.gradients_in,
                self.gradients_out,
            ):
                end.end_batch()
        return batch


class Batch:
    def __init__(
        self, runner: Runner, rows: list[slice], passes: Passes, tally: Tally, *, is_training: bool
    ) -> None:
        self.has_failed = False  # here or, as far as this stage has heard, on another
        self._runner = runner
        self._grid = runner.grid
        self._rows = rows
        self._passes = passes
        self._tally = tally
        self._is_training = is_training
        self._factors: dict[int, float] = {}
        self._weight = 0.0
        self._error: Exception | None = None
        self._blame = ""
        self._outgoing: tuple[bytes, Parcel] = (b"", _NOTHING)

    def take(self, action: Action, index: int) -> None:
        runner = self._runner
        if action is Action.RECV_ACTIVATION:
            runner.activations_in.start()
        elif action is Action.RECV_GRADIENT:
            runner.gradients_in.start()
        elif action is Action.FORWARD:
            self._pass(action, index, None if self._grid.is_first else runner.activations_in)
        elif action is Action.BACKWARD:
            self._pass(action, index, None if self._grid.is_last else runner.gradients_in)
        else:
            is_forward = action is Action.SEND_ACTIVATION
            (header, parcel), self._outgoing = self._outgoing, (b"", _NOTHING)
            sender = runner.activations_out if is_forward else runner.gradients_out
            sender.start(header, parcel.blocks)

    def _pass(self, action: Action, index: int, source: Receiver | None) -> None:
        note, received = source.take() if source else (None, None)
        self.has_failed |= note == _FAILED
        if not self.has_failed:
            try:
                if action is Action.FORWARD:
                    self._forward(index, received)
                else:
                    self._backward(index, note, received)
            except Exception as error:
                self._error, self.has_failed = error, True
                self._blame = f"in the {action.name.lower()} pass of micro-batch {index}"
                if action is Action.FORWARD:
                    given = self._passes.describe_inputs(self._rows[index], received)
                    origin = f" from stage {self._grid.stage - 1}" if source else ""
                    self._blame += f", given {given}{origin}"
        if self.has_failed:
            self._outgoing = pack_header(_FAILED, _NOTHING), _NOTHING

    def _forward(self, index: int, received: Parcel | None) -> None:
        rows = self._rows[index]
        if not self._grid.is_last:
            parcel = self._passes.forward(index, rows, received)
            self._outgoing = pack_header(None, parcel), parcel
            return
        weight = self._passes.finish(index, rows, received)
        self._weight += weight
        if self._is_training:
            self._factors[index] = self._tally.add(
                weight, rows.stop - rows.start, self._rows[-1].stop
            )

    def _backward(self, index: int, note: Any, received: Parcel | None) -> None:
        tally = self._tally
        if received is not None:
            tally.unit, tally.weight = note
        parcel = self._passes.backward(index, received or self._factors.pop(index))
        self._outgoing = pack_header([tally.unit, tally.weight], parcel), parcel

    def attempt(self, work: Callable[[], object]) -> None:
        """Runs more of this stage's work, whose error then counts as that of a pass."""
        try:
            if not self.has_failed:
                work()
        except Exception as error:
            self._error, self.has_failed, self._blame = error, True, "after its passes"

    def end(self, message: Any = None, failure: type[Error] = StepCancelled) -> Outcome:
        """Collective. Raises on all ranks if any stage has. A rank gets its own exception back."""
        grid = self._grid
        error, self._error = self._error, None
        with grid.failing_together():
            loss_sum = self._passes.loss_sum() if grid.is_last and not self.has_failed else 0.0
            blame = f"{self._blame}: {describe(error)}" if error else ""
            reports = exchange(
                grid.comm, "libddp pipeline end", [blame, loss_sum, self._weight, message]
            )
        if error is not None and failure is StepCancelled:
            error.add_note(f"This was raised by {grid.name_of(grid.comm.rank)} {self._blame}.")
            raise error
        for rank, (blame, *_) in enumerate(reports):
            if blame:
                what = "dropped the batch" if failure is StepCancelled else "cannot run the sample"
                raise failure(
                    f"The pipeline {what}, because {grid.name_of(rank)} raised {blame}"
                ) from error
        weight = sum(report[2] for report in reports)
        loss = sum(report[1] for report in reports) / weight if weight else math.nan
        return Outcome(loss, weight, [report[3] for report in reports])
