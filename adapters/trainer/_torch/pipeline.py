"""The pipeline as a strategy of the trainer."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor, nn

from libddp.torch import Pipeline

from .._metrics import Metrics, Totals
from .._operator import MicroBatch
from .._strategies import deal_by_replica, pipeline_calls, waiting_for_the_cause
from .batches import detached, inputs_of
from .strategies import Strategy

if TYPE_CHECKING:
    from .operator import TorchOperator


class Pipelined(Strategy):
    """A rank trains only its stage. Its other layers catch up when training ends."""

    is_pipeline = True

    def __init__(self, operator: "TorchOperator") -> None:
        super().__init__(operator)
        settings = operator.settings.pipeline
        self._score: Callable[[Any, Any], tuple[Tensor, float]]
        self._pipeline = pipeline = Pipeline(
            cast("nn.Sequential", self.model),
            lambda outputs, rows: self._score(outputs, rows),
            micro_batches=settings.micro_batches,
            stages=settings.stages,
            schedule=settings.schedule,
            device=operator.device,
            comm=operator.comm,
        )
        self.has_outputs = pipeline.stage == pipeline.stages - 1
        self.communicators = pipeline.stage_comm, pipeline.replica_comm

    def compute_gradients(
        self, operator: "TorchOperator", batches: Sequence[MicroBatch]
    ) -> list[Metrics]:
        scores: list[tuple[Metrics, float]] = []

        def score(outputs: Any, rows: Any) -> tuple[Tensor, float]:
            metrics, weight = operator._score(outputs, rows), operator.weight_of(rows)
            scores.append((detached(metrics), weight))
            return metrics["loss"], weight

        results, self._score = [], score
        try:
            for batch, goes_on in pipeline_calls(operator, batches):
                with waiting_for_the_cause(self._pipeline.comm), operator.autocast():
                    self._pipeline.step(
                        _inputs(batch), batch, accumulate=goes_on, scaler=operator.scaler
                    )
                totals = Totals()
                while scores:
                    totals.add(*scores.pop(0))
                results.append(totals.as_metrics())
        finally:
            del self._score  # it holds the operator
        return results[: len(batches)]

    def forward(self, batch: Any) -> Any:
        with waiting_for_the_cause(self._pipeline.comm):
            return self._pipeline.predict(_inputs(batch))

    def clip(self, limit: float) -> None:
        self._pipeline.clip_grad_norm_(limit)

    def stop_requested(self) -> bool:
        return self._pipeline.comm.should_stop()

    def prepare_loader(self, loader: Iterable[Any]) -> None:
        deal_by_replica(loader, self._pipeline.replica, self._pipeline.replicas)

    def model_state(self) -> dict[str, Any]:
        return dict(self._pipeline.state_dict())

    def optimizer_state(self) -> dict[str, Any]:
        numbers = {name: number for number, name in enumerate(self._parameter_names())}
        named = self._pipeline.optimizer_state_dict(self.optimizer)
        state = {numbers[name]: values for name, values in named["state"].items()}
        return {"state": state, "param_groups": self.optimizer.state_dict()["param_groups"]}

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        names = self._parameter_names()
        groups = [
            group | {"params": [names[number] for number in group["params"]]}
            for group in state["param_groups"]
        ]
        named = {names[number]: values for number, values in state["state"].items()}
        self._pipeline.load_optimizer_state_dict(
            self.optimizer, {"state": named, "param_groups": groups}
        )

    def _parameter_names(self) -> list[str]:
        """In the optimizer's order, since other strategies' checkpoints have only numbers."""
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        return [names[id(p)] for group in self.optimizer.param_groups for p in group["params"]]

    def end_training(self) -> None:
        state = self.model_state()
        for name, own in self.model.state_dict().items():
            if isinstance(own, Tensor) and not own.is_meta:
                own.copy_(state[name])

    def close(self) -> None:
        self.end_training()
        self.optimizer.load_state_dict(self.optimizer_state())
        super().close()
        self._pipeline.close()


def _inputs(batch: Any) -> Any:
    inputs = inputs_of(batch)
    return inputs[0] if len(inputs) == 1 else inputs
