"""The operator for PyTorch."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

import libddp.torch
from libddp import ArgumentError, Communicator, StateError

from .._batches import in_step, require_iterable
from .._history import monitored
from .._init import choose_device
from .._metrics import Mean, Metrics, Sum
from .._operator import MicroBatch, Operator
from ..checkpoint import load_weights
from . import batches as _batches
from .pipeline import Pipelined
from .predictions import Part, gather_in_order, plain_outputs
from .strategies import DataParallel, Strategy

_PRECISIONS = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_FULL_PRECISION = contextlib.nullcontext()
# A model's next operator takes over, as when a notebook's cell runs again.
_strategies: weakref.WeakKeyDictionary[nn.Module, Strategy] = weakref.WeakKeyDictionary()


class TorchOperator(Operator):
    """Subclass it, and in `setup` set `model`, the loaders, and what you need of the following.

    Attributes:
        optimizer, scheduler: The defaults are built from the config.
        scheduler_interval: "epoch" or "step".
        loss_fn, metrics: Functions of outputs and targets, for the default `compute_gradients`
            and `validate_batch`.
    """

    model: nn.Module
    optimizer: Optimizer
    scheduler: Any = None
    scheduler_interval: Literal["epoch", "step"] | None = None
    loss_fn: _batches.LossFunction | None = None
    metrics: Mapping[str, _batches.LossFunction] = {}

    def __init__(self, config: Any = None, *, comm: Communicator | None = None) -> None:
        self._strategy: Strategy | None = None
        super().__init__(config, comm=comm)
        if not isinstance(getattr(self, "model", None), nn.Module):
            found = type(getattr(self, "model", None)).__name__
            raise ArgumentError(f"The model is a {found}. It must be a torch.nn.Module.")
        if self.loss_fn is not None:
            _batches.require_mean(self.loss_fn)
        if (earlier := _strategies.pop(self.model, None)) and not earlier.is_closed:
            earlier.close()
        if isinstance(self.loss_fn, nn.Module):
            self.loss_fn.to(self.device)
        if self.settings.strategy != "pipeline":  # which moves only this rank's stage
            self.model.to(self.device)
        self._is_on_cpu = self.device.type == "cpu"
        self._build_optimizer()
        self.scaler = libddp.torch.GradScaler(enabled=self.settings.precision == "float16")
        self._strategy = self._start_strategy()
        self.is_synchronous = self._strategy.is_synchronous
        self.is_pipeline = self._strategy.is_pipeline
        self.counts_samples = self._strategy.has_outputs
        _strategies[self.model] = self._strategy

    @functools.cached_property
    def device(self) -> torch.device:
        return choose_device(self.comm, self.settings.device)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """The block for a forward pass in the config's precision."""
        dtype = _PRECISIONS.get(self.settings.precision)
        return _FULL_PRECISION if dtype is None else torch.autocast(self.device.type, dtype)

    def backward(self, loss: Tensor) -> None:
        """Call it once in `compute_gradients`, with the batch's mean loss."""
        (self.scaler.scale(loss) if self.scaler.is_enabled() else loss).backward()

    # ---- For the user's subclass

    def compute_gradients(self, batch: Any) -> Metrics:
        """Runs the forward pass and `self.backward`, and returns the batch's metrics.

        Returning without a backward pass leaves the batch out.
        """
        with self.autocast():
            metrics = self._score(_batches.call_model(self.model, batch), batch)
        self.backward(metrics["loss"])
        return metrics

    def apply_gradients(self) -> None:
        """Runs on all ranks once in each step, after the gradients have been averaged."""
        if is_scaled := self.scaler.is_enabled():
            self.scaler.unscale_(self.optimizer)
        if self.settings.clip_norm is not None:
            self._open_strategy.clip(self.settings.clip_norm)
        if is_scaled:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()

    def validate_batch(self, batch: Any) -> Metrics:
        """Runs in evaluation mode, without gradients, and under `autocast`."""
        outputs = self._open_strategy.forward(batch)
        return self._score(outputs, batch) if self._open_strategy.has_outputs else {}

    def weight_of(self, batch: Any) -> float:
        counted = _batches.counted_targets(self.loss_fn, _batches.targets_of(batch))
        return self.samples_in(batch) if counted is None else counted

    # ---- For whoever drives it

    def predict(self, loader: Iterable[Any], select: Callable[[Any], Any] | None = None) -> Any:
        """Collective. The model's outputs, or what `select` makes of them, in dataset order."""
        require_iterable("loader", loader)
        self.prepare_loader(loader)
        parts: list[Part] = []
        with self._failing_together(), self.evaluating():
            for step, (batch, indices) in enumerate(in_step(loader, self.comm)):
                samples = 0 if batch is None else self.samples_in(batch)
                outputs = self._open_strategy.forward(self._on_device(batch) if samples else None)
                if samples and self._open_strategy.has_outputs:
                    keys = list(indices) if indices else [(step, self.comm.rank)] * samples
                    parts.append(
                        (keys, plain_outputs(select(outputs) if select else outputs, samples))
                    )
            return gather_in_order(self.comm, parts)

    def get_parameters(self) -> dict[str, Any]:
        """Collective. A copy of the whole model's `state_dict()`, in host memory."""
        return dict(_on_host(self._open_strategy.model_state()))

    def set_parameters(self, parameters: Mapping[str, Any]) -> None:
        load_weights(self.model, parameters)

    def close(self) -> None:
        """Leaves the model a plain one, with all its parameters. All ranks call it."""
        super().close()
        if self._strategy is not None and not self._strategy.is_closed:
            self._strategy.close()

    # ---- For the loop

    @property
    def _open_strategy(self) -> Strategy:
        if self._strategy is None or self._strategy.is_closed:
            raise StateError(
                "This trainer is closed, or another has taken over its model. Make a new one."
            )
        return self._strategy

    def train_step(self, batches: Sequence[MicroBatch]) -> Sequence[Metrics]:
        self.optimizer.zero_grad()
        if not self._is_on_cpu:
            batches = [MicroBatch(self._on_device(batch), weight) for batch, weight in batches]
        # The graphs are freed here, before the optimizer has pushed them out of the caches.
        results = list(map(_batches.detached, self._open_strategy.compute_gradients(self, batches)))
        self.apply_gradients()
        if self.scheduler_interval == "step":
            self.scheduler.step()
        return results

    def validation_step(self, batch: Any) -> Metrics:
        if batch is None:
            self._open_strategy.forward(None)
            return {}
        return _batches.detached(self.validate_batch(self._on_device(batch)))

    @contextlib.contextmanager
    def evaluating(self) -> Any:
        """Afterwards each layer is in its own mode again, such as a frozen BatchNorm."""
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        try:
            with torch.no_grad(), self.autocast():
                yield
        finally:
            for module, is_training in modes:
                module.training = is_training

    def prepare_loader(self, loader: Iterable[Any]) -> None:
        self._open_strategy.prepare_loader(loader)

    def end_epoch(self) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(monitored(self.history[-1], self.settings))
        elif self.scheduler_interval == "epoch":
            self.scheduler.step()

    def training_state(self) -> dict[str, Any]:
        return {
            "optimizer": _on_host(self._open_strategy.optimizer_state()),
            "scheduler": None if self.scheduler is None else self.scheduler.state_dict(),
            "scaler": self.scaler.state_dict(),
        }

    def load_training_state(self, state: dict[str, Any]) -> None:
        # An optimizer keeps the tensors that it is given.
        self._open_strategy.load_optimizer_state(_on_host(state["optimizer"]))
        if self.scheduler is not None and state["scheduler"] is not None:
            self.scheduler.load_state_dict(dict(state["scheduler"]))
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    def stop_requested(self) -> bool:
        return self._open_strategy.stop_requested()

    def settle(self) -> None:
        self._open_strategy.settle()

    def end_training(self) -> None:
        self._open_strategy.end_training()

    def learning_rate(self) -> float:
        return float(self.optimizer.param_groups[0].get("lr", "nan"))

    def communicators(self) -> list[Communicator]:
        return [self.comm, *(self._strategy.communicators if self._strategy else ())]

    def _score(self, outputs: Any, batch: Any) -> dict[str, Any]:
        """The results of `loss_fn` and `metrics`."""
        if self.loss_fn is None:
            raise StateError(
                f"{type(self).__name__} has no loss_fn. Set one in setup(), or override "
                "compute_gradients and validate_batch."
            )
        targets = _batches.targets_of(batch)
        found = self.loss_fn(outputs, targets)
        is_named = not isinstance(found, Tensor) and isinstance(found, Mapping)
        metrics = dict(found) if is_named else {"loss": found}
        loss = metrics.get("loss")
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            shown = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
            raise ArgumentError(
                f"loss_fn gave a loss of {shown}. Return the batch's mean as a tensor, alone or "
                "under 'loss' in a dict."
            )
        for name, function in self.metrics.items():
            with torch.no_grad():
                value = function(outputs, targets)
            is_bare = not isinstance(value, Mean | Sum)
            # Class weights are a matter of the loss alone.
            if is_bare and getattr(self.loss_fn, "weight", None) is not None:
                value = Mean(value, self.samples_in(batch))
            metrics[name] = value
        return metrics

    def _on_device(self, batch: Any) -> Any:
        return _batches.to_device(batch, self.device)

    def _start_strategy(self) -> Strategy:
        if self.settings.strategy != "pipeline":
            return DataParallel(self)
        for name in "compute_gradients", "validate_batch":
            if getattr(type(self), name) is not getattr(TorchOperator, name):
                raise ArgumentError(
                    f"A pipeline runs the passes itself, so it cannot use your {name}. Set "
                    "loss_fn and metrics in setup(), or choose another strategy."
                )
        return Pipelined(self)

    def _build_optimizer(self) -> None:
        settings = self.settings
        if getattr(self, "optimizer", None) is None:
            if settings.optimizer is None or settings.optimizer.is_optax:
                raise ArgumentError(
                    "There is no PyTorch optimizer. Pass one, or name one in the config, as in "
                    "optimizer='adamw'."
                )
            self.optimizer = settings.optimizer.build(self.model.parameters())
        if not isinstance(self.optimizer, Optimizer):
            raise ArgumentError(
                f"The optimizer is {self.optimizer!r}. Pass one such as "
                "torch.optim.AdamW(model.parameters())."
            )
        own = set(map(id, self.model.parameters()))
        if any(id(p) not in own for group in self.optimizer.param_groups for p in group["params"]):
            raise ArgumentError(
                "The optimizer has a parameter that is not in the model, so the ranks would not "
                "keep it equal. Build it from model.parameters(), and add other parts to the model."
            )
        if self.scheduler is None and settings.scheduler is not None:
            self.scheduler = settings.scheduler.build(self.optimizer)
            self.scheduler_interval = self.scheduler_interval or settings.scheduler.interval
        if self.scheduler_interval not in (None, "epoch", "step"):
            raise ArgumentError(
                f"scheduler_interval is {self.scheduler_interval!r}. Pass 'epoch' or 'step'."
            )
        if isinstance(self.scheduler, ReduceLROnPlateau) and self.scheduler_interval == "step":
            raise ArgumentError(
                "ReduceLROnPlateau follows each epoch's metric. Set its interval to 'epoch'."
            )
        self.scheduler_interval = self.scheduler and (self.scheduler_interval or "epoch")


def _on_host(state: Any) -> Any:
    return _batches.map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), state)
