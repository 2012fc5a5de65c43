"""The training loop, for any framework."""

import contextlib
import itertools
import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import libddp
from libddp import ArgumentError, Communicator, StateError

from ._batches import Draw, draws_of, first_length, in_step, require_iterable
from ._config import Config
from ._failure import failing_together
from ._fit import Callback, Fit
from ._history import EpochResult
from ._init import resolve_config
from ._loader import Loader
from ._metrics import Metrics, Totals
from ._randomness import seed_everything
from ._throughput import LocalStep, StepLog, StepRecord
from .checkpoint import CheckpointError, Checkpoints


class MicroBatch(NamedTuple):
    batch: Any
    weight: float
    """The samples or tokens that the batch's loss is a mean of."""


class Operator(ABC):
    """Trains and validates on all ranks together. Every rank makes the same calls.

    A framework's subclass supplies `train_step` and the parameters and state. A user's subclass
    of that supplies `setup`, `compute_gradients` and `validate_batch`.

    Args:
        config: A Config; the default is the one given to `init`. Anything else is left to
            `setup`, as `self.config`, and the settings are then the default's.
    """

    def __init__(self, config: Any = None, *, comm: Communicator | None = None) -> None:
        self.settings = resolve_config(config if isinstance(config, Config) else None, {})
        self.config = self.settings if config is None else config
        self.comm = libddp.world() if comm is None else comm
        self.train_loader: Iterable[Any] | None = None
        self.validation_loader: Iterable[Any] | None = None
        self.accumulation_steps = self.settings.accumulation_steps
        self.is_synchronous = True  # or ranks may be some steps apart, and should seldom meet
        self.is_pipeline = False  # then validation_step is collective, and may get None
        self.counts_samples = True  # of the ranks that get the same batches, only one does
        self.epoch = 0
        self.steps = 0
        self.history: list[EpochResult] = []
        self._draws: Iterator[Draw] | None = None
        self._drawn_from: Iterable[Any] | None = None
        self._loaded_place: Any = None  # of the loader, which a Trainer gets only later
        self._epoch_is_over = False
        self._log = StepLog(self.comm, self.settings.output_dir)
        self._fit = Fit(self.settings)
        self.setup()

    # ---- For the user's subclass

    @abstractmethod
    def setup(self) -> None:
        """Builds the model, the optimizer and the loaders from `self.config`."""

    def validate_batch(self, batch: Any) -> Metrics:
        raise StateError(f"{type(self).__name__} cannot validate. Give it a validate_batch method.")

    def weight_of(self, batch: Any) -> float:
        """What the batch's loss is a mean of. The default is its number of samples."""
        return self.samples_in(batch)

    def samples_in(self, batch: Any) -> int:
        """The default is the length of the batch's first array."""
        if (count := first_length(batch)) is None:
            raise ArgumentError(
                f"A batch is a {type(batch).__name__} with no array in it, so its size is not "
                "known. Override samples_in."
            )
        return count

    def custom_state(self) -> dict[str, Any]:
        """Whatever else a checkpoint should hold."""
        return {}

    def load_custom_state(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Takes what `custom_state` gave."""

    # ---- For the framework's subclass

    @abstractmethod
    def train_step(self, batches: Sequence[MicroBatch]) -> Sequence[Metrics]:
        """Collective. Makes one update, and returns each micro-batch's metrics.

        A rank that has run out of data gets no micro-batch, and takes part with weight 0.
        """

    @abstractmethod
    def get_parameters(self) -> dict[str, Any]:
        """Collective. A copy of the whole model, as arrays in host memory, by name."""

    @abstractmethod
    def set_parameters(self, parameters: Mapping[str, Any]) -> None:
        """Collective. All ranks pass the same."""

    @abstractmethod
    def training_state(self) -> dict[str, Any]:
        """Collective. The optimizer's state and the like, in a form for any number of ranks."""

    @abstractmethod
    def load_training_state(self, state: dict[str, Any]) -> None:
        """Collective. Takes what `training_state` gave, after `set_parameters`."""

    def end_epoch(self) -> None:  # noqa: B027
        """Runs on every rank after an epoch's last step."""

    def stop_requested(self) -> bool:
        """Collective, after each step. Override it if the step already carries the answer."""
        return self.comm.should_stop()

    def settle(self) -> None:  # noqa: B027
        """Collective. Gives all ranks the same parameters, if they are not synchronous."""

    def end_training(self) -> None:  # noqa: B027
        """Collective, at the end of `fit`."""

    def learning_rate(self) -> float:
        """For the log."""
        return math.nan

    def communicators(self) -> list[Communicator]:
        """All in which a step may wait, `comm` first."""
        return [self.comm]

    def prepare_loader(self, loader: Iterable[Any]) -> None:  # noqa: B027
        """Runs before each pass, for a strategy that deals out batches in another way."""

    def evaluating(self) -> contextlib.AbstractContextManager[Any]:
        """The block in which validation runs."""
        return contextlib.nullcontext()

    def validation_step(self, batch: Any) -> Metrics:
        """Calls `validate_batch` in the framework's way."""
        return self.validate_batch(batch)

    # ---- For whoever drives it

    def fit(
        self,
        epochs: int | None = None,
        *,
        callbacks: Sequence[Callback] = (),
        progress: bool = True,
    ) -> list[EpochResult]:
        """Trains as `Trainer.train` does, with validation, checkpoints and early stopping."""
        self._require_loader("train_loader")
        if self.validation_loader is not None:
            self._require_loader("validation_loader")
        self._fit.run(self, self.settings.epochs if epochs is None else epochs, callbacks, progress)
        return list(self.history)

    def stop(self) -> None:
        """From a callback on any rank: ends `fit` on all ranks, after this step."""
        self._fit.stop_is_wanted = True

    def train(self, num_steps: int | None = None) -> dict[str, float]:
        """Makes `num_steps` updates, across epochs, or by default finishes the epoch.

        Returns the metrics of those steps, which are the same on all ranks.
        """
        _require_steps(num_steps)
        self._require_loader("train_loader")
        goal = None if num_steps is None else self.steps + num_steps
        with self._failing_together():
            self._log.flush()
            self._log.of_call = Totals()
            while self.steps != goal:
                self._step()
                if self._epoch_is_over:
                    self._close_epoch(validating=False)
                    if goal is None:
                        break
            self._log.flush()
            self.settle()
            return self._log.of_call.combined(self.comm).values()

    def validate(self, num_steps: int | None = None) -> dict[str, float]:
        """The metrics of the validation data, or of each rank's first `num_steps` batches."""
        _require_steps(num_steps)
        loader, totals = self._require_loader("validation_loader"), Totals()
        if isinstance(loader, Loader) and loader is not self._drawn_from:
            loader.set_epoch(self.epoch)  # so that a resumed run sees the same random numbers
        with self._failing_together(), self.evaluating():
            batches = (
                (batch for batch, _ in in_step(loader, self.comm)) if self.is_pipeline else loader
            )
            for batch in itertools.islice(batches, num_steps):
                if batch is not None and self.samples_in(batch):
                    totals.add(self.validation_step(batch), self.weight_of(batch))
                elif self.is_pipeline:
                    self.validation_step(None)
            return totals.combined(self.comm).values()

    @property
    def last_record(self) -> StepRecord | None:
        """The latest step that the ranks have added up, which they do every few steps."""
        return self._log.last

    def state_dict(self) -> dict[str, Any]:
        """Collective. All that training needs to go on, as dicts, lists, numbers and arrays."""
        self._log.flush()
        self.settle()
        totals, place = self._log.of_epoch.combined(self.comm), self._loaded_place
        if place is None and isinstance(self._drawn_from, Loader):
            place = self._drawn_from.state_dict()
        return {
            "model": self.get_parameters(),
            "training": self.training_state(),
            "progress": {
                "epoch": self.epoch,
                "steps": self.steps,
                "history": [list(result) for result in self.history],
                "totals": [totals.means, totals.sums],
                "loader": place,
            },
            "custom": self.custom_state(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Collective. All ranks pass the same."""
        progress = state["progress"]
        self._draws, self._epoch_is_over, self._loaded_place = None, False, progress["loader"]
        self.set_parameters(state["model"])
        self.load_training_state(state["training"])
        self.epoch, self.steps = progress["epoch"], progress["steps"]
        self.history = [EpochResult(*fields) for fields in progress["history"]]
        self._log.restart()
        if self.comm.rank == 0:
            self._log.of_epoch.merge(*progress["totals"])
        self.load_custom_state(state["custom"])

    def save(self, folder: str | os.PathLike[str], metric: float | None = None) -> None:
        """Adds a checkpoint to a folder, which keeps the last few and the best by `metric`."""
        with self._failing_together():
            self._checkpoints(folder).save(self.state_dict(), self.steps, metric)

    def load(self, folder: str | os.PathLike[str], which: str | int = "latest") -> bool:
        """Goes back to the checkpoint "latest", "best" or of a step. False if there is none."""
        state: dict[str, Any] = dict.fromkeys(("model", "training", "progress", "custom"))
        with self._failing_together():
            if self._checkpoints(folder).load(state, which) is None:
                return False
            self.load_state_dict(state)
        return True

    def close(self) -> None:
        """Ends the loader's workers, and frees what the strategy holds."""
        self._draws = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        self._draws = None  # closing may be collective, and the others may not get here

    # ---- The loop, which Fit drives too

    def _step(self) -> bool:
        """Makes the epoch's next update. False if it turns out to have no more."""
        done = self.steps - (self.history[-1].steps if self.history else 0)
        draws, self._draws = self._draws, None  # it is spent if it raises
        if draws is None or self._drawn_from is not self.train_loader:
            draws = self._start_drawing(done)
        start, waited = time.perf_counter(), self._seconds_waiting()
        draw, self._draws = next(draws, None), draws
        self._epoch_is_over = draw is None or draw.is_last
        if draw is None:
            if not done:
                self._draws = None
                raise ArgumentError(
                    f"The training loader gave no batch on any rank in epoch {self.epoch + 1}. "
                    "Check that the data is not empty or smaller than a batch with drop_last, "
                    "and that the loader is not a generator, which lasts for one epoch only."
                )
            return False
        drawn, waited_for_data = time.perf_counter(), self._seconds_waiting() - waited
        parts, weights, samples = [], [], 0
        for batch in draw.batches:
            if size := self.samples_in(batch):
                samples += size
                weights.append(self.weight_of(batch))
                parts.append(MicroBatch(batch, weights[-1]))
        rate = self.learning_rate()
        results = self.train_step(parts)
        self.steps += 1
        step = LocalStep(
            self.steps,
            self.epoch + 1,
            rate,
            results,
            weights,
            samples if self.counts_samples else 0,
            drawn - start - waited_for_data,
            self._seconds_waiting() - waited,
            time.perf_counter() - start,
        )
        self._log.add(step, period=10 if self.is_synchronous else 100)
        return True

    def _start_drawing(self, done: int) -> Iterator[Draw]:
        loader = self._drawn_from = self.train_loader
        assert loader is not None
        if self.steps == 0 and self.comm.size > 1:
            # Not before, so that all ranks have split their data alike.
            seed_everything(self.settings.seed, self.comm.rank)
        if self._loaded_place is not None and isinstance(loader, Loader):
            loader.load_state_dict(self._loaded_place)
        self._loaded_place = None
        self._log.open(self.steps)
        return draws_of(loader, self.comm, self.accumulation_steps, self.epoch, done)

    def _close_epoch(self, *, validating: bool) -> EpochResult:
        self._draws, self._epoch_is_over = None, False
        train = self._log.end_epoch()
        self.settle()
        result = EpochResult(
            self.epoch + 1, self.steps, train, self.validate() if validating else {}
        )
        self.epoch += 1
        self.history.append(result)
        self._log.add_epoch(result)
        self.end_epoch()
        return result

    def _seconds_waiting(self) -> float:
        seconds = 0.0
        for comm in self.communicators():
            seconds += comm.counters().seconds_waiting
        return seconds

    def _checkpoints(self, folder: str | os.PathLike[str]) -> Checkpoints:
        keep, best = self.settings.checkpoint.keep, self.settings.monitor_mode
        return Checkpoints(folder, keep=keep, best=best, comm=self.comm)

    def _failing_together(self) -> contextlib.AbstractContextManager[None]:
        return failing_together(self.communicators, shared=(CheckpointError,))

    def _require_loader(self, name: str) -> Iterable[Any]:
        loader: Iterable[Any] | None = getattr(self, name)
        if loader is None:
            raise StateError(f"{type(self).__name__} has no {name}. Set self.{name} in setup().")
        require_iterable(name, loader)
        self.prepare_loader(loader)
        return loader


def _require_steps(num_steps: int | None) -> None:
    if num_steps is not None and (type(num_steps) is not int or num_steps < 0):
        raise ArgumentError(f"num_steps is {num_steps!r}. Pass a whole number, 0 or more, or None.")
