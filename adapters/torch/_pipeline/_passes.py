"""A stage's forward and backward passes over one batch."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from libddp import ArgumentError, UnsupportedError
from libddp.pipeline._channel import Block, Parcel
from libddp.pipeline._runner import read_weight

from .. import _codec
from .._device import CPU, stream_of
from .._inventory import dense_strides, dtype_name, dtype_named
from .._wire import capsule_of, stored_bytes
from ._batches import name_of, take_rows, tensors_in

LossFunction = Callable[[Any, Any], Any]


class TensorAllocator:
    def __init__(self, device: torch.device) -> None:
        self.has_device = device.type == "cuda"
        self._device = device

    def stream(self) -> int | None:
        return stream_of(self._device)

    def allocate(self, nbytes: int, is_on_device: bool) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self._device if is_on_device else CPU)

    def lend(self, array: Tensor) -> Any:
        return capsule_of(array)

    def wrap(self, memory: memoryview) -> Tensor:
        return torch.frombuffer(memory, dtype=torch.uint8)


def _pack(tensors: Sequence[Tensor]) -> tuple[list[Any], list[Block]]:
    tensors = [tensor.resolve_conj().resolve_neg() for tensor in tensors]
    layouts = [[t.shape, dense_strides(t), dtype_name(t.dtype)] for t in tensors]
    return layouts, [Block(stored_bytes(t), t.nbytes, t.is_cuda) for t in tensors]


def _unpack(layouts: Sequence[Any], blocks: Sequence[Block]) -> list[Tensor]:
    return [
        block.array.new_empty(0, dtype=dtype_named(dtype)).set_(
            block.array.untyped_storage(), 0, shape, strides
        )
        for (shape, strides, dtype), block in zip(layouts, blocks, strict=True)
    ]


class _Inlet:
    """Where received tensors enter the graph, and where their gradients leave it."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors
        self.gradients: Sequence[Tensor | None] = [None] * len(tensors)


class _Enter(torch.autograd.Function):
    """A leaf would refuse a first layer that works in place, and might copy its gradient."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, inlet: _Inlet) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.inlet = inlet
        tensors, inlet.tensors = inlet.tensors, []
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, None]:
        ctx.inlet.gradients = gradients
        return None, None


class _Graph(NamedTuple):
    inlet: _Inlet
    ends: list[GradientEdge] | list[Tensor]


class TorchPasses:
    def __init__(
        self,
        module: nn.Module,
        device: torch.device,
        inputs: Any,
        targets: Any,
        loss_fn: LossFunction | None,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        self.outputs: list[Any] = []  # of the last stage, if there is no loss
        self._module = module
        self._device = device
        self._inputs = inputs
        self._targets = targets
        self._loss_fn = loss_fn
        self._scaler = scaler
        self._graphs: dict[int, _Graph] = {}
        self._losses: list[tuple[Tensor, float]] = []
        self._anchor = torch.empty(0, device=device, requires_grad=True)

    def forward(self, index: int, rows: slice, activations: Parcel | None) -> Parcel:
        outputs, inlet = self._run(rows, activations)
        detached: list[Tensor] = []
        structure = _codec.encode(outputs, "The stage's output", detached)
        tensors = tensors_in(outputs)
        if len(tensors) != len(detached):
            raise UnsupportedError(
                "The stage's output has a sparse tensor, or one in a set. Cut the model elsewhere."
            )
        trained = [i for i, t in enumerate(tensors) if t.requires_grad and torch.is_grad_enabled()]
        if torch.is_grad_enabled():
            # An edge keeps the graph but not the output, which is freed once it is sent.
            self._graphs[index] = _Graph(inlet, [get_gradient_edge(tensors[i]) for i in trained])
        layouts, blocks = _pack(detached)
        return Parcel([structure, layouts, trained], blocks)

    def finish(self, index: int, rows: slice, activations: Parcel | None) -> float:
        outputs, inlet = self._run(rows, activations)
        weight = float(rows.stop - rows.start)
        if self._loss_fn is None:
            self.outputs.append(outputs)
            return weight
        loss = self._loss_fn(outputs, take_rows(self._targets, rows, self._device))
        if isinstance(loss, tuple) and len(loss) == 2:
            loss, weight = loss[0], read_weight(loss[1])
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = name_of(loss.dtype, loss.shape) if isinstance(loss, Tensor) else repr(loss)[:80]
            raise ArgumentError(f"The loss is {found}. Return the micro-batch's mean as a tensor.")
        if weight:
            self._losses.append((loss.detach().reshape(()), weight))
        if torch.is_grad_enabled():
            self._graphs[index] = _Graph(inlet, [loss])
        return weight

    def _run(self, rows: slice, activations: Parcel | None) -> tuple[Any, _Inlet]:
        if activations is None:
            return self._module(take_rows(self._inputs, rows, self._device)), _Inlet([])
        structure, layouts, trained = activations.description
        tensors = _unpack(layouts, activations.blocks)
        inlet = _Inlet([tensors[place] for place in trained])
        if trained:
            entered = _Enter.apply(self._anchor, inlet)
            for place, tensor in zip(trained, entered, strict=True):
                tensors[place] = tensor
        return self._module(_codec.decode(structure, tensors)), inlet

    def backward(self, index: int, gradients: Parcel | float) -> Parcel:
        inlet, ends = self._graphs.pop(index)
        if isinstance(gradients, Parcel):
            layouts, places = gradients.description
            seeds = _unpack(layouts, gradients.blocks)
        else:
            places, seeds = ([0], [self._seed(ends[0], gradients)]) if gradients else ([], [])
        if seeds:
            is_cast = torch.is_autocast_enabled(self._device.type)
            no_cast = torch.autocast(self._device.type, enabled=False) if is_cast else None
            with no_cast or contextlib.nullcontext():
                torch.autograd.backward([ends[place] for place in places], seeds)
        found = {i: g.to_dense() for i, g in enumerate(inlet.gradients) if g is not None}
        layouts, blocks = _pack(list(found.values()))
        return Parcel([layouts, list(found)], blocks)

    def _seed(self, loss: Any, factor: float) -> Tensor:
        """The scaler sees no graph, so every stage's gradients look alike to the reduction."""
        seed = torch.full_like(loss, factor, dtype=torch.promote_types(loss.dtype, torch.float32))
        return (self._scaler.scale(seed) if self._scaler else seed).to(loss.dtype)

    def loss_sum(self) -> float:
        if not self._losses:
            return 0.0
        losses, weights = zip(*self._losses, strict=True)
        values = torch.stack(losses).tolist()
        return float(sum(loss * weight for loss, weight in zip(values, weights, strict=True)))

    def describe_inputs(self, rows: slice, activations: Parcel | None) -> str:
        if activations is None:
            own = tensors_in(take_rows(self._inputs, rows, torch.device("meta")))
            return ", ".join(name_of(tensor.dtype, tensor.shape) for tensor in own)
        layouts = activations.description[1]
        return ", ".join(name_of(dtype, shape) for shape, _, dtype in layouts) or "no tensor"
