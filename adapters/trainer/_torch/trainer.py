"""A model, a loss and an optimizer, trained on all ranks."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from torch import nn
from torch.optim import Optimizer

from libddp import ArgumentError, Communicator, StateError

from .._config import Config
from .._fit import CHECKPOINTS_FOLDER, Callback
from .._history import EpochResult
from .._init import resolve_config
from .._plot import plot
from .batches import LossFunction, require_mean
from .operator import TorchOperator


class _GivenParts(TorchOperator):
    def __init__(self, config: Config, comm: Communicator | None, **parts: Any) -> None:
        self._parts = parts
        self.callbacks: Sequence[Callback] = ()
        super().__init__(config, comm=comm)

    def setup(self) -> None:
        vars(self).update(self._parts)

    def custom_state(self) -> dict[str, Any]:
        return {name: callback.state_dict() for name, callback in self._stateful().items()}

    def load_custom_state(self, state: dict[str, Any]) -> None:
        for name, callback in self._stateful().items():
            if name in state:
                callback.load_state_dict(state[name])

    def _stateful(self) -> dict[str, Any]:
        found = [callback for callback in self.callbacks if hasattr(callback, "state_dict")]
        return {f"{type(callback).__name__} {n}": callback for n, callback in enumerate(found)}


class Trainer:
    """Trains a PyTorch model on all ranks. Every rank makes the same calls.

    A batch `(*inputs, targets)` gives `loss_fn(model(*inputs), targets)`, a dict gives
    `loss_fn(model(**batch), batch)`, and a lone tensor is both input and target.

    Args:
        loss_fn: Returns the batch's mean loss, or a dict with that as "loss" and further metrics.
        optimizer, scheduler: The defaults are built from the config.
        scheduler_interval: Whether the scheduler steps after each "epoch", or each "step".
        metrics: Functions of outputs and targets, which return a batch's mean, `Mean` or `Sum`.
        weight: Gives what a batch's loss is a mean of, such as its tokens; by default its samples.
        callbacks: Those with `state_dict` and `load_state_dict` are saved in checkpoints.
        progress: Whether rank 0 shows a progress bar.
        config: The default is the one given to `init`.
        settings: Replace keys of the config, such as `strategy`, `precision` or `output_dir`.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFunction,
        optimizer: Optimizer | None = None,
        *,
        scheduler: Any = None,
        scheduler_interval: Literal["epoch", "step"] | None = None,
        metrics: Mapping[str, LossFunction] | None = None,
        weight: Callable[[Any], float] | None = None,
        callbacks: Sequence[Callback] = (),
        progress: bool = True,
        config: Config | None = None,
        comm: Communicator | None = None,
        **settings: Any,
    ) -> None:
        require_mean(loss_fn)
        metrics = {} if metrics is None else metrics
        if not isinstance(metrics, Mapping) or not all(
            isinstance(name, str) and name != "loss" and callable(function)
            for name, function in metrics.items()
        ):
            raise ArgumentError(
                f"metrics is {metrics!r}. Pass a dict of functions of outputs and targets, under "
                "other names than 'loss'."
            )
        parts: dict[str, Any] = {}
        if weight is not None:
            parts["weight_of"] = lambda batch: float(weight(batch))
        self._progress = progress
        self._operator = _GivenParts(
            resolve_config(config, settings),
            comm,
            model=model,
            loss_fn=loss_fn,
            optimizer=optimizer,
            scheduler=scheduler,
            scheduler_interval=scheduler_interval,
            metrics=dict(metrics),
            callbacks=tuple(callbacks),
            **parts,
        )

    @property
    def operator(self) -> TorchOperator:
        """What callbacks get. It has the model, optimizer, device, epoch, steps and history."""
        return self._operator

    def train(
        self, epochs: int, train_loader: Iterable[Any], test_loader: Iterable[Any] | None = None
    ) -> list[EpochResult]:
        """Trains for `epochs` more, and returns the results of all epochs so far.

        With an `output_dir`, the first call resumes from its latest checkpoint, and the epochs
        in that count as done.
        """
        operator = self._operator
        operator.train_loader, operator.validation_loader = train_loader, test_loader
        return operator.fit(epochs, callbacks=operator.callbacks, progress=self._progress)

    def validate(self, loader: Iterable[Any]) -> dict[str, float]:
        """The loss and the metrics over all ranks' samples."""
        before, self._operator.validation_loader = self._operator.validation_loader, loader
        try:
            return self._operator.validate()
        finally:
            self._operator.validation_loader = before

    def predict(self, loader: Iterable[Any], select: Callable[[Any], Any] | None = None) -> Any:
        """Gives each rank all outputs, or what `select` makes of them, in the dataset's order."""
        return self._operator.predict(loader, select)

    def save(self, folder: str | os.PathLike[str] | None = None) -> None:
        """Adds a checkpoint to a folder, by default that of the run."""
        self._operator.save(self._output_dir() / CHECKPOINTS_FOLDER if folder is None else folder)

    def load(
        self, which: str | int = "latest", folder: str | os.PathLike[str] | None = None
    ) -> None:
        """Goes back to the checkpoint "latest", "best" or of a step."""
        folder = self._output_dir() / CHECKPOINTS_FOLDER if folder is None else folder
        if not self._operator.load(folder, which):
            raise StateError(f"{folder} has no {which} checkpoint. Train first, or name a folder.")

    def plot(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Rank 0 draws the loss and the time split, by default as run.png in `output_dir`."""
        folder = self._output_dir()
        path = folder / "run.png" if path is None else Path(path)
        return plot(folder, path) if self._operator.comm.rank == 0 else path

    def close(self) -> None:
        """Leaves the model a plain one, with all its parameters."""
        self._operator.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._operator.__exit__(kind)

    def _output_dir(self) -> Path:
        if self._operator.settings.output_dir is None:
            raise StateError("This trainer has no output_dir. Pass one to Trainer or to init.")
        return self._operator.settings.output_dir
