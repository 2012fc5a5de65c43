"""The training loop, for any framework."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import libddp
from libddp import ArgumentError, Communicator, StateError

from ._messages import largest
from ._metrics import Metrics, Totals


class MicroBatch(NamedTuple):
    batch: Any
    weight: float
    """The samples or tokens that the batch's loss is a mean of."""


class Operator(ABC):
    """Trains and validates on all ranks together. Every rank makes the same calls.

    A framework's subclass supplies `train_step` and the parameters and state. A user's subclass
    of that supplies `setup`, `compute_gradients` and `validate_batch`.
    """

    def __init__(self, config: Any = None, *, comm: Communicator | None = None) -> None:
        self.config = config
        self.comm = libddp.world() if comm is None else comm
        self.train_loader: Iterable[Any] | None = None
        self.validation_loader: Iterable[Any] | None = None
        self.accumulation_steps: int = getattr(config, "accumulation_steps", 1)
        self.epoch = 0
        self.steps = 0
        self._batches: Iterator[Any] | None = None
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
        if (count := _first_length(batch)) is None:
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

    # ---- For whoever drives it

    def train(self, num_steps: int | None = None) -> dict[str, float]:
        """Makes `num_steps` updates, across epochs, or by default finishes the epoch.

        Returns the metrics of those steps, which are the same on all ranks.
        """
        if self.train_loader is None:
            raise StateError("There is nothing to train on. Set train_loader in setup().")
        totals = Totals()
        goal = None if num_steps is None else self.steps + num_steps
        while self.steps != goal:
            is_new = self._batches is None
            if self._batches is None:
                self._batches = iter(self.train_loader)
            drawn = list(itertools.islice(self._batches, self.accumulation_steps))
            if not largest(self.comm, "libddp.trainer step", len(drawn)):
                self._batches = None
                self.epoch += 1
                self.end_epoch()
                if goal is None:
                    break
                if is_new:
                    raise StateError("The training loader gave no batch on any rank.")
                continue
            batches = [MicroBatch(batch, self.weight_of(batch)) for batch in drawn]
            for part, metrics in zip(batches, self.train_step(batches), strict=True):
                totals.add(metrics, part.weight)
            self.steps += 1
        return totals.combined(self.comm).values()

    def validate(self, num_steps: int | None = None) -> dict[str, float]:
        """The metrics of the validation data, or of each rank's first `num_steps` batches."""
        if self.validation_loader is None:
            raise StateError("There is nothing to validate on. Set validation_loader in setup().")
        totals = Totals()
        for batch in itertools.islice(self.validation_loader, num_steps):
            totals.add(self.validate_batch(batch), self.weight_of(batch))
        return totals.combined(self.comm).values()

    def state_dict(self) -> dict[str, Any]:
        """Collective. All that training needs to go on, as dicts, lists, numbers and arrays."""
        loader: Any = self.train_loader
        return {
            "parameters": self.get_parameters(),
            "training": self.training_state(),
            "loader": loader.state_dict() if hasattr(loader, "state_dict") else None,
            "progress": {"epoch": self.epoch, "steps": self.steps},
            "custom": self.custom_state(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Collective. All ranks pass the same."""
        self.set_parameters(state["parameters"])
        self.load_training_state(state["training"])
        self._batches = None
        if state["loader"] is not None:
            self.train_loader.load_state_dict(state["loader"])  # type: ignore[union-attr]
        self.epoch, self.steps = state["progress"]["epoch"], state["progress"]["steps"]
        self.load_custom_state(state["custom"])

    def close(self) -> None:
        """Ends the loader's workers, and frees what the strategy holds."""
        self._batches = None


def _first_length(batch: Any) -> int | None:
    if getattr(batch, "shape", None):
        return int(batch.shape[0])
    parts = batch.values() if isinstance(batch, Mapping) else batch
    if isinstance(batch, Mapping | list | tuple):
        return next((n for part in parts if (n := _first_length(part)) is not None), None)
    return None
