"""A bucket set that holds a model's parameters, and of each gradient only a share."""

import dataclasses
import math
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from libddp import Buckets, Communicator, Optimizer, Statistics, UnsupportedError

from .. import _tensors
from .._buckets import BucketOptions, GradientBuckets
from .._device import Scale
from .._inventory import Spec, dtype_named
from .._slot import Slot, tensor_over
from ._placeholder import Note, SpreadGradient

By = float | Literal["value"]


class Part(NamedTuple):
    """This rank's elements of a tensor, in the order of memory. A complex number counts as two."""

    offset: int
    gradient: Tensor
    parameter: Tensor


class Held:
    """One parameter, whose values lie in the set."""

    def __init__(self, parameter: Tensor, slot: Slot, place: Slot) -> None:
        self.parameter = weakref.ref(parameter)
        self.spec = slot.spec
        self.index = slot.index
        self.slot = slot
        self.place = place
        self.placeholder = SpreadGradient(place.tensor(), Note(slot.spec.name))

    @property
    def dtype(self) -> torch.dtype:
        return dtype_named(self.spec.dtype)

    @property
    def has_master(self) -> bool:
        return self.dtype.itemsize == 2

    @property
    def has_gradient(self) -> bool:
        parameter = self.parameter()
        return parameter is not None and parameter.grad is self.placeholder

    def move_in(self, parameter: Tensor) -> None:
        parameter.data = self.place.tensor().copy_(parameter.detach())

    def move_out(self) -> None:
        """A view would keep the whole set alive."""
        if (parameter := self.parameter()) is None:
            return
        if self.place.holds(parameter):
            parameter.data = parameter.detach().clone()
        if isinstance(parameter.grad, SpreadGradient):
            parameter.grad = None

    def new_state(self) -> Tensor:
        """Room for a whole tensor of state on the host, with its elements in the set's order."""
        dtype = torch.float32 if self.has_master else self.dtype
        return torch.empty_strided(self.spec.shape, self.spec.strides, dtype=dtype, device="cpu")

    def flat_state(self, state: Tensor) -> Tensor:
        return flat(self.new_state().copy_(state.detach()))


def flat(dense: Tensor) -> Tensor:
    values = dense.as_strided((dense.numel(),), (1,))
    return torch.view_as_real(values).view(-1) if values.is_complex() else values


def follow(master: Tensor, parameter: Tensor) -> Tensor:
    """A master holds only where it rounds to the parameter, which the user may have changed."""
    return torch.where(master.to(parameter.dtype) == parameter, master, parameter)


def require_holdable(specs: Sequence[Spec], parameters: Mapping[str, Tensor]) -> None:
    names: dict[int, str] = {}
    for spec in specs:
        if not spec.grad_dtype or not all(spec.shape):
            continue
        first = names.setdefault(parameters[spec.name].data_ptr(), spec.name)
        if spec.sparse:
            problem = "has sparse gradients. Build its layer with sparse=False"
        elif spec.grad_dtype != spec.dtype:
            problem = f"is {spec.dtype} with {spec.grad_dtype} gradients. Leave grad_dtype alone"
        elif first != spec.name:
            problem = f"shares its memory with '{first}'. Tie them as one Parameter"
        else:
            continue
        raise UnsupportedError(f"'{spec.name}' {problem}, or use strategy='allreduce'.")


@dataclasses.dataclass
class Outcome:
    """A finished step's gradient."""

    unscaled_by: Scale = 1.0
    is_unscaled: bool = False  # a GradScaler has been asked to, so the user counts on it
    is_spent: bool = False
    shown: Sequence[str] = ()  # the parameters that got a placeholder
    stale: Sequence[str] = ()  # in one process these would include an earlier gradient
    statistics: Statistics | None = None  # of a sum of steps, which the set does not know


class HoldingBuckets(GradientBuckets):
    def __init__(
        self,
        comm: Communicator,
        specs: list[Spec],
        options: BucketOptions,
        gpu: torch.device | None,
        parameters: Mapping[str, Tensor],
    ) -> None:
        super().__init__(comm, specs, options, gpu)
        self.comm = comm
        self.has_servers = options.strategy == "parameter_server"
        self.outcome = Outcome(is_spent=True)
        self.held: dict[str, Held] = {}
        self._parts: dict[Held, Part] = {}
        for name, slot in self.slots.items():
            place = Slot(slot.index, slot.bucket, slot.spec, self.set.parameter(slot.index))
            self.held[name] = Held(parameters[name], slot, place)
            self.held[name].move_in(parameters[name])
            if options.strategy == "sharded_gradients":
                slot.expected = 1  # a first step without overlap would need the whole gradient

    @property
    def set(self) -> Buckets:
        assert self._set is not None
        return self._set

    def are_for(self, parameters: Mapping[str, Tensor]) -> bool:
        return all(held.parameter() is parameters.get(name) for name, held in self.held.items())

    def reclaim(self) -> list[str]:
        """Takes back the parameters whose `.data` has been pointed elsewhere, and names them."""
        moved = []
        for name, held in self.held.items():
            parameter = held.parameter()
            if parameter is None or held.place.holds(parameter):
                continue
            if (parameter.shape, parameter.dtype) == (held.spec.shape, held.dtype):
                held.move_in(parameter)
                moved.append(name)
        return moved

    def part(self, held: Held) -> Part:
        """Asked for only when needed, since the set then no longer folds clipping into updates."""
        if held not in self._parts:
            offset, size, gradient, parameter = self.set.shard(held.index)
            if size:
                self._parts[held] = Part(offset, tensor_over(gradient), tensor_over(parameter))
            else:
                nothing = torch.empty(0, dtype=held.dtype.to_real(), device=self.device)
                self._parts[held] = Part(offset, nothing, nothing)
        return self._parts[held]

    def scale_left_on(self, held: Held) -> float:
        return float(self.outcome.unscaled_by) if held.dtype is torch.float16 else 1.0

    def whole_statistics(self) -> Statistics:
        """Waits for a GPU."""
        return self.outcome.statistics or self.set.statistics()

    def add(self, earlier: Mapping[str, Tensor]) -> None:
        """Collective. Adds this rank's parts of an earlier step's gradient to the last step's."""
        for name, values in earlier.items():
            self.part(self.held[name]).gradient.add_(values)
        self._measure()

    def clip(self, limit: float, found: Statistics, by: By) -> None:
        if self.outcome.statistics is None:
            self.set.clip(limit, found, by=by)
            return
        for held in self.held.values():
            gradient = self.part(held).gradient
            if by == "value":
                bound = min(limit * self.scale_left_on(held), torch.finfo(gradient.dtype).max)
                gradient.clamp_(-bound, bound)
            else:
                gradient.mul_(limit / ((found.norm if by == 2 else found.max_abs) + 1e-6))
        self._measure()

    def _measure(self) -> None:
        squares = largest = 0.0
        overflow = None
        for name, held in self.held.items():
            found = _tensors.measure({name: self.part(held).gradient})
            scale = self.scale_left_on(held)
            squares += found.sum_of_squares / scale**2
            largest = max(largest, found.max_abs / scale)
            if found.not_finite and overflow is None:
                overflow = Statistics(math.inf, math.inf, True, held.index, None, name)
        own = overflow or Statistics(squares, largest)
        self.outcome.statistics = self.comm.combine_statistics(own)

    def update(self, groups: list[Optimizer], group_of: Sequence[int | None] | None) -> None:
        """Collective. With no groups it publishes the parts as they are."""
        if self._packer is not None:
            self._packer.follow_stream()
        self.outcome.is_spent = True
        self.set.update(groups, group_of)
        note_writes(self.held.values())

    def close(self) -> None:
        for held in self.held.values():
            held.move_out()
        self.held, self._parts = {}, {}
        super().close()


def note_writes(written: Iterable[Held]) -> None:
    """So that autograd refuses a graph from before, as after a step of torch's."""
    increment_version([p for held in written if (p := held.parameter()) is not None])
