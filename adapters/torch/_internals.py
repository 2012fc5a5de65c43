"""Every private name of torch that the adapter depends on."""

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, _utils, nn
from torch._compile import _disable_dynamo
from torch.nn.modules import batchnorm
from torch.utils import _pytree
from torch.utils.hooks import RemovableHandle

BatchNormBase = batchnorm._BatchNorm

Function = TypeVar("Function", bound=Callable[..., Any])
Subclass = TypeVar("Subclass", bound=Tensor)

# Identifies the innermost running backward pass; -1 outside of one. Later passes have higher ids.
backward_id: Callable[[], int] = torch._C._current_graph_task_id


def backward_depth(frame: FrameType | None = None) -> int:
    """How many calls of backward() are nested on this thread, or on that of the frame."""
    engine = torch.autograd.graph._engine_run_backward.__code__
    frame = frame or sys._getframe()
    depth = 0
    while frame is not None:
        depth += frame.f_code is engine
        frame = frame.f_back
    return depth


def any_thread_is_in_backward() -> bool:
    return any(map(backward_depth, sys._current_frames().values()))


# In a hook: whether autograd runs a GPU's nodes on a thread of its own.
has_device_threads: Callable[[], bool] = torch._C._is_multithreading_enabled


def raw_stream(device_index: int) -> int:
    """As torch.cuda.current_stream().cuda_stream, which takes microseconds."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def multiply_all(tensors: list[Tensor], factor: float | Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def flatten(tensors: list[Tensor]) -> Tensor:
    """Of one dtype. The result may be a view of a single tensor."""
    return cast("Tensor", _utils._flatten_dense_tensors(tensors))  # type: ignore[no-untyped-call]


def unflatten(flat: Tensor, like: list[Tensor]) -> list[Tensor]:
    return list(_utils._unflatten_dense_tensors(flat, like))  # type: ignore[no-untyped-call]


def skips_on_device(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it reads an attribute `found_inf`, and does not want the scaler itself."""
    return getattr(optimizer, "_step_supports_amp_scaling", False) and (
        "grad_scaler" not in inspect.signature(optimizer.step).parameters
    )


def queue_callback(callback: Callable[[], None]) -> None:
    """Runs `callback` when the innermost backward pass ends. One that raises only releases it."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def running_node() -> torch.autograd.graph.Node | None:
    """In a queued callback: the node of an outer pass that started this one, if any."""
    return cast("torch.autograd.graph.Node | None", torch._C._current_autograd_node())


def is_accumulating() -> bool:
    """Whether autograd is adding to a `.grad` on this thread."""
    node = running_node()
    return node is not None and node.name() == "torch::autograd::AccumulateGrad"


def without_values(subclass: type[Subclass], like: Tensor) -> Subclass:
    """Every operation on it goes to the subclass's __torch_dispatch__."""
    return Tensor._make_wrapper_subclass(
        subclass, like.shape, like.stride(), dtype=like.dtype, device=like.device
    )


no_torch_function: Any = torch._C._disabled_torch_function_impl
leaves: Callable[[Any], list[Any]] = _pytree.tree_leaves


def move_hook(handle: RemovableHandle, *, last: bool) -> None:
    table: Any = handle.hooks_dict_ref()
    table.move_to_end(handle.id, last=last)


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
