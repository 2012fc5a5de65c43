"""How a batch reaches the device, the model and the loss."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from libddp import ArgumentError

from .._metrics import Mean, Metrics, Sum

LossFunction = Callable[[Any, Any], Any]
_SEQUENCES = (list, tuple)
_FEW = 256


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """Through dicts, lists and tuples, which keep their types."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Mapping):
        changed = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, part in value.items():
            changed[key] = map_tensors(change, part)
        return changed
    if isinstance(value, list | tuple):
        parts = [map_tensors(change, part) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    return value


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    return map_tensors(lambda tensor: tensor.to(device, non_blocking=True), batch)


def inputs_of(batch: Any) -> tuple[Any, ...]:
    if isinstance(batch, _SEQUENCES):
        return tuple(batch[:-1] or batch)
    return (batch,)


def targets_of(batch: Any) -> Any:
    return batch[-1] if isinstance(batch, _SEQUENCES) else batch


def call_model(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, _SEQUENCES) or not isinstance(batch, Mapping):
        return model(*inputs_of(batch))
    return model(**batch)


def require_mean(loss_fn: object) -> None:
    if not callable(loss_fn):
        raise ArgumentError(
            f"loss_fn is a {type(loss_fn).__name__}. Pass a function of outputs and targets."
        )
    if isinstance(loss_fn, type):
        raise ArgumentError(f"loss_fn is a class. Pass an instance: {loss_fn.__name__}().")
    reduction = getattr(loss_fn, "reduction", "mean")
    if reduction in ("sum", "none"):
        raise ArgumentError(
            f"loss_fn has reduction={reduction!r}, but ranks and batches are combined as weighted "
            "means. Use reduction='mean'."
        )


def counted_targets(loss_fn: object, targets: Any) -> float | None:
    """What torch's losses for classes divide by, with ignored targets and class weights."""
    weights = None
    if loss_fn is functional.cross_entropy or loss_fn is functional.nll_loss:
        ignored = -100
    elif isinstance(loss_fn, nn.CrossEntropyLoss | nn.NLLLoss):
        ignored, weights = loss_fn.ignore_index, loss_fn.weight
    else:
        return None
    if not isinstance(targets, Tensor) or targets.is_floating_point():
        return None
    if weights is None:
        if targets.ndim == 1 and targets.numel() <= _FEW:  # faster than two of torch's operations
            listed = targets.tolist()
            return len(listed) - listed.count(ignored)
        return int((targets != ignored).sum())
    return float(weights.to(targets.device)[targets[targets != ignored].long()].sum())


def detached(metrics: Metrics) -> Metrics:
    """Metrics wait some steps to be read, and must not keep the steps' graphs."""
    if not isinstance(metrics, (dict, Mapping)):
        raise ArgumentError(
            f"A batch's metrics are a {type(metrics).__name__}. Return a dict, such as "
            "{'loss': loss}."
        )
    return {name: _detach(value) for name, value in metrics.items()}


def _detach(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach()
    if isinstance(value, Mean):
        return Mean(_detach(value.value), _detach(value.weight))
    return Sum(_detach(value.value)) if isinstance(value, Sum) else value
