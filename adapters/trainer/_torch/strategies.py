"""What differs between the strategies, behind one interface."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, cast

from torch import nn

import libddp.torch
from libddp import Communicator, StateError

from .._metrics import Metrics
from .._operator import MicroBatch
from .._strategies import strategy_and_staleness
from .batches import call_model

if TYPE_CHECKING:
    from .operator import TorchOperator


class Strategy(ABC):
    """It lasts as long as the model, so it keeps neither that nor the operator alive."""

    is_synchronous = True
    is_pipeline = False
    is_closed = False
    has_outputs = True
    """Whether `forward` gives this rank the model's outputs."""
    communicators: Sequence[Communicator] = ()
    """Besides the operator's."""

    def __init__(self, operator: "TorchOperator") -> None:
        self._model, self.optimizer = weakref.ref(operator.model), operator.optimizer

    @property
    def model(self) -> nn.Module:
        return cast("nn.Module", self._model())

    @abstractmethod
    def compute_gradients(
        self, operator: "TorchOperator", batches: Sequence[MicroBatch]
    ) -> list[Metrics]: ...

    @abstractmethod
    def clip(self, limit: float) -> None: ...

    @abstractmethod
    def forward(self, batch: Any) -> Any: ...

    @abstractmethod
    def stop_requested(self) -> bool: ...

    def prepare_loader(self, loader: Iterable[Any]) -> None:  # noqa: B027
        pass

    def settle(self) -> None:  # noqa: B027
        pass

    def end_training(self) -> None:  # noqa: B027
        pass

    def model_state(self) -> dict[str, Any]:
        return dict(self.model.state_dict())

    def optimizer_state(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state)

    def close(self) -> None:
        self.is_closed = True


class DataParallel(Strategy):
    """Every rank runs the whole model."""

    def __init__(self, operator: "TorchOperator") -> None:
        super().__init__(operator)
        is_on_cpu = operator.device.type == "cpu"
        name, staleness = strategy_and_staleness(operator.settings, is_on_cpu=is_on_cpu)
        self.is_synchronous = staleness == 0
        self._sync = libddp.torch.sync_gradients(
            self.model,
            comm=operator.comm,
            strategy=name,
            optimizer=self.optimizer,
            staleness=staleness,
        )

    def compute_gradients(
        self, operator: "TorchOperator", batches: Sequence[MicroBatch]
    ) -> list[Metrics]:
        sync, results = self._sync, []
        before = self._step_number()
        for place, (batch, weight) in enumerate(batches, 1):
            sync.set_weight(weight)
            if place == len(batches):
                results.append(operator.compute_gradients(batch))
            else:
                with sync.no_sync():
                    results.append(operator.compute_gradients(batch))
        if (ended := self._step_number() - before) > 1:
            raise StateError(
                f"compute_gradients ran {ended} backward passes through the model. Add up the "
                "losses, and call self.backward once."
            )
        if not ended:
            self._end_step(operator)
        return results

    def _end_step(self, operator: "TorchOperator") -> None:
        """No backward pass has ended it: there was no batch, or the last one was left out."""
        reached = next((p for p in self.model.parameters() if p.grad is not None), None)
        if reached is None:
            self._sync.sit_out()
        else:  # sit_out would drop the earlier micro-batches
            self._sync.set_weight(0)
            operator.backward(reached.sum().real)

    def _step_number(self) -> int:
        step = self._sync.last_step
        return 0 if step is None else step.number

    def clip(self, limit: float) -> None:
        libddp.torch.clip_grad_norm_(self.model.parameters(), limit)

    def forward(self, batch: Any) -> Any:
        return None if batch is None else call_model(self.model, batch)

    def settle(self) -> None:
        self._sync.settle()

    def stop_requested(self) -> bool:
        # The handle's answer would stay true, and end a later run in this process too.
        if is_requested := self._sync.should_stop:
            self._sync._replica.team.should_stop = False
        return is_requested

    def close(self) -> None:
        super().close()
        self._sync.remove()
