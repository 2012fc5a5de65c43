"""Every private name of torch that the adapter depends on."""

import sys
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.nn.modules import batchnorm

BatchNormBase = batchnorm._BatchNorm

Function = TypeVar("Function", bound=Callable[..., Any])

# Identifies the innermost running backward pass; -1 outside of one. Later passes have higher ids.
backward_id: Callable[[], int] = torch._C._current_graph_task_id


def backward_depth() -> int:
    """How many backward passes are nested on this thread."""
    engine = torch.autograd.graph._engine_run_backward.__code__
    frame: FrameType | None = sys._getframe()
    depth = 0
    while frame is not None:
        depth += frame.f_code is engine
        frame = frame.f_back
    return depth


def queue_callback(callback: Callable[[], None]) -> None:
    """Runs `callback` when the innermost backward pass ends. One that raises only releases it."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def running_node() -> torch.autograd.graph.Node | None:
    """In a queued callback: the node of an outer pass that started this one, if any."""
    return cast("torch.autograd.graph.Node | None", torch._C._current_autograd_node())


def never_compiled(function: Function) -> Function:
    """torch.compiler.disable, but the compiler is imported only on the first call."""
    return cast("Function", _disable_dynamo(function))


def gradient_hooks(parameter: Tensor) -> dict[int, object]:
    """The live table of a parameter's post-accumulate hooks."""
    return parameter._post_accumulate_grad_hooks or {}


def version(tensor: Tensor) -> int:
    """Rises with each write in place."""
    return tensor._version


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and values as they are stored, coalesced or not."""
    return tensor._indices(), tensor._values()


# The model is walked in every step, and the public iterators take several times as long.


def children(module: nn.Module) -> Iterable[tuple[str, nn.Module | None]]:
    return module._modules.items()


def own_parameters(module: nn.Module) -> Mapping[str, Tensor | None]:
    return module._parameters


def own_buffers(module: nn.Module) -> Mapping[str, Tensor | None]:
    return module._buffers
