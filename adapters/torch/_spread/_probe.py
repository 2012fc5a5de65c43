"""Finds out by trial whether an optimizer treats each element by itself, as shards require."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from libddp import UnsupportedError

from ._stand_in import Group, State, run_step, settings_of, stand_in

_SHAPE = (4, 6)
_CUT = 7
_STEPS = 3


def scalars_of(optimizer: Optimizer) -> dict[str, bool]:
    """The keys of state that are not by element, and whether each lies on a GPU."""
    name = type(optimizer).__name__
    refusal = (
        f"{name} needs whole tensors, or is random, so it cannot run on shards. Use an "
        "element-wise optimizer, or strategy='allreduce'."
    )
    if any(isinstance(value, Optimizer) for value in vars(optimizer).values()):
        raise UnsupportedError(f"{name} wraps another optimizer. Give sync_gradients that one.")
    scalars = {}
    for group in optimizer.param_groups:
        if not group["params"]:
            continue
        try:
            with torch.random.fork_rng(devices=[]), torch.no_grad():
                start, whole, state = _trial(optimizer, group, lambda values: values)
                head = _trial(optimizer, group, lambda values: values.flatten()[:_CUT])[1]
                tail = _trial(optimizer, group, lambda values: values.flatten()[_CUT:])[1]
        except Exception as error:
            raise UnsupportedError(f"{refusal} A trial step raised {error!r}.") from error
        pieces = torch.cat([head, tail]).view(_SHAPE)
        if not torch.allclose(whole - start, pieces - start, rtol=1e-4, atol=1e-6):
            raise UnsupportedError(refusal)
        for key, value in state.items():
            if isinstance(value, Tensor) and value.shape != _SHAPE:
                scalars[key] = value.is_cuda
    return scalars


def _trial(
    optimizer: Optimizer, group: Group, cut: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor, State]:
    """A tensor before and after a few steps, and its state."""
    model = max(group["params"], key=Tensor.dim)
    generator = torch.Generator().manual_seed(0)
    draws = torch.randn(_STEPS + 1, *_SHAPE, generator=generator, dtype=torch.float32, device="cpu")
    start, *gradients = (cut(values).to(model.device) for values in draws)
    tensor = start.clone().requires_grad_()
    settings = {key: _own(value) for key, value in settings_of(group).items()}
    if settings.get("lr") is not None:
        settings["lr"] = 0.1  # a warm-up starts at 0

    def shrink(key: str, value: Any) -> Any:
        """Some optimizers make their state in the constructor."""
        if isinstance(value, Tensor) and key != "step" and value.shape == model.shape:
            return torch.ones_like(start)
        return _own(value)

    state = {key: shrink(key, value) for key, value in optimizer.state.get(model, {}).items()}
    double = stand_in(optimizer, [settings | {"params": [tensor]}], {tensor: state})
    for key in vars(double).keys() - {"param_groups", "state"}:
        vars(double)[key] = _own(vars(double)[key])
    for gradient in gradients:
        tensor.grad = 10 * gradient  # large enough for any clipping by norm to show
        run_step(double)
    return start, tensor.detach(), double.state[tensor]


def _own(value: Any) -> Any:
    """A trial must leave no trace in the optimizer."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    return copy.copy(value) if isinstance(value, list | dict | set) else value
