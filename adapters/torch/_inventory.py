"""What a model holds, in a form that ranks can compare."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from libddp import UnsupportedError

from . import _internals

NamedModules = list[tuple[str, nn.Module]]


class Spec(NamedTuple):
    """A parameter or buffer without its values."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    # The rest describes the gradient, and is empty for a tensor that gets none.
    grad_dtype: str = ""
    strides: tuple[int, ...] = ()
    sparse: bool = False
    is_cuda: bool = False  # of the tensor itself; the index differs between the ranks

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "Spec":
        name, shape, dtype, grad_dtype, strides, sparse, is_cuda = fields
        return cls(name, tuple(shape), dtype, grad_dtype, tuple(strides), sparse, is_cuda)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise UnsupportedError(f"Another rank sent {name!r}, which is no dtype in this torch.")
    return dtype


def walk(roots: Iterable[tuple[str, nn.Module]]) -> NamedModules:
    """Each module once, with the prefix of its tensors' names, in the order of named_modules."""
    found: dict[int, tuple[str, nn.Module]] = {}
    pending = list(roots)[::-1]
    while pending:
        prefix, module = entry = pending.pop()
        if id(module) not in found:
            found[id(module)] = entry
            if below := _internals.children(module):
                pending += [(f"{prefix}{key}.", m) for key, m in below if m is not None][::-1]
    return list(found.values())


def parameters_of(modules: NamedModules) -> dict[str, Tensor]:
    """A tied parameter appears once, under its first name."""
    found: dict[int, tuple[str, Tensor]] = {}
    for prefix, module in modules:
        for key, parameter in _internals.own_parameters(module).items():
            if parameter is not None and id(parameter) not in found:
                found[id(parameter)] = (prefix + key, parameter)
    return dict(found.values())


def buffers_of(modules: NamedModules) -> dict[str, Tensor]:
    """Dense buffers only: sparse and quantized ones have no bytes that could be overwritten."""
    return {
        prefix + key: buffer
        for prefix, module in modules
        for key, buffer in _internals.own_buffers(module).items()
        if buffer is not None and buffer.layout is torch.strided and not buffer.is_quantized
    }


def require_sendable(name: str, tensor: Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        raise UnsupportedError(
            f"'{name}' belongs to a lazy module and has no shape yet. Run one forward pass first."
        )
    if not tensor.is_cpu and not tensor.is_cuda:
        raise UnsupportedError(
            f"'{name}' is on the device {tensor.device}, and libddp serves only CPU and CUDA "
            "tensors. Move it with .to()."
        )
    wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if tensor.layout is not torch.strided or tensor.is_quantized or wrapper:
        raise UnsupportedError(f"'{name}' is no plain dense tensor, so libddp cannot send it.")


def value_specs(tensors: Mapping[str, Tensor]) -> list[Spec]:
    for name, tensor in tensors.items():
        require_sendable(name, tensor)
    return [
        Spec(name, tuple(t.shape), dtype_name(t.dtype), is_cuda=t.is_cuda)
        for name, t in tensors.items()
    ]


def gpu_of(parameters: Mapping[str, Tensor]) -> torch.device | None:
    """Refuses a model whose gradients would need more than one set of buckets."""
    trainable = {p.device: name for name, p in parameters.items() if p.requires_grad}
    gpus = {p.device: name for name, p in parameters.items() if p.is_cuda}
    for found in trainable, gpus:
        if len(found) > 1:
            (device, name), (other_device, other), *_ = found.items()
            raise UnsupportedError(
                f"'{name}' is on {device} and '{other}' on {other_device}. Move the whole model to "
                "one device, and start a rank for each GPU."
            )
    return next(iter(gpus), None)


def parameter_specs(modules: NamedModules, parameters: Mapping[str, Tensor]) -> list[Spec]:
    dense = {
        id(parameter)
        for _, module in modules
        if not (isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse)
        for parameter in _internals.own_parameters(module).values()
    }
    return [
        spec._replace(
            grad_dtype=dtype_name(grad_dtype(parameter)),
            strides=dense_strides(parameter),
            sparse=id(parameter) not in dense,
        )
        if parameter.requires_grad
        else spec
        for spec, parameter in zip(value_specs(parameters), parameters.values(), strict=True)
    ]


def grad_dtype(parameter: Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """The tensor's own strides if its elements fill their memory, else row-major ones."""
    shape, strides = tensor.shape, tensor.stride()
    filled = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size != 1 and stride != filled:
            return tuple(shape[dim + 1 :].numel() for dim in range(len(shape)))
        filled *= size
    return strides


def first_difference(specs_by_rank: Mapping[int, Sequence[Spec]]) -> str | None:
    """Says which tensor differs between two ranks, and how."""
    (first, expected), *others = specs_by_rank.items()
    for rank, specs in others:
        left = {spec.name: spec for spec in expected}
        right = {spec.name: spec for spec in specs}
        for name in left | right:
            if name not in left or name not in right:
                has, lacks = (first, rank) if name in left else (rank, first)
                return f"rank {has} has '{name}' and rank {lacks} does not"
            for here, there in zip(_traits(left[name]), _traits(right[name]), strict=True):
                if here != there:
                    return f"'{name}' {here} on rank {first} but {there} on rank {rank}"
        for one, other in zip(left, right, strict=True):
            if one != other:
                return f"rank {first} has '{one}' where rank {rank} has '{other}'"
    return None


def _traits(spec: Spec) -> tuple[str, ...]:
    return (
        f"has shape {list(spec.shape)}",
        f"is {spec.dtype}",
        "is on a GPU" if spec.is_cuda else "is on the CPU",
        "is trainable" if spec.grad_dtype else "is frozen",
        f"has {spec.grad_dtype} gradients",
        f"has strides {list(spec.strides)}",
        "has sparse gradients" if spec.sparse else "has dense gradients",
    )
