"""Any element-wise optimizer of torch, run on this rank's parts of the parameters."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from .._wire import broadcast_tensors, exchange
from ._built_in import MASTER
from ._holding import Held, HoldingBuckets, flat, follow
from ._send import send
from ._stand_in import Group, State

_LABEL = "libddp.torch optimizer state"


class OnShards:
    def __init__(self, buckets: HoldingBuckets, scalars: dict[str, bool]) -> None:
        self._buckets = buckets
        self._scalars = scalars
        self._targets: dict[Held, Tensor] = {}  # what the optimizer updates: a part, or its master
        self._states: dict[Held, State] = {}
        self._stepping: list[Held] = []

    @property
    def state_bytes(self) -> int:
        kept = [value for state in self._states.values() for value in state.values()]
        kept += [target for held, target in self._targets.items() if held.has_master]
        return sum(value.nbytes for value in kept if isinstance(value, Tensor))

    def _target(self, held: Held) -> Tensor:
        part = self._buckets.part(held).parameter
        if held not in self._targets:
            self._targets[held] = (part.float() if held.has_master else part.data).requires_grad_()
        elif held.has_master:
            self._targets[held].data = follow(self._targets[held].data, part)
        return self._targets[held]

    def lend(
        self, group_of: Sequence[int | None], groups: Sequence[Group], states: dict[Tensor, State]
    ) -> None:
        """Adds this rank's parts, with their gradients, to a stand-in's groups and state."""
        self._stepping = []
        for held, number in zip(self._buckets.held.values(), group_of, strict=True):
            if number is None or not len(gradient := self._buckets.part(held).gradient):
                continue
            target = self._target(held)
            target.grad = gradient.to(target.dtype)
            if (scale := self._buckets.scale_left_on(held)) != 1:
                target.grad.div_(scale)
            groups[number]["params"].append(target)
            states[target] = self._states.get(held, {})
            self._stepping.append(held)

    def publish(self, double: Optimizer) -> None:
        """Collective, once the stand-in has stepped. Takes the parts' state out of it."""
        for held in self._stepping:
            target, part = self._targets[held], self._buckets.part(held).parameter
            self._states[held], target.grad = double.state.pop(target, {}), None
            if target.data_ptr() != part.data_ptr():
                part.copy_(target.data)
                if not held.has_master:  # the optimizer assigned to `.data`
                    target.data = part
        self._buckets.update([], None)

    def gather(self, held: Held) -> State:
        comm, part = self._buckets.comm, self._buckets.part(held)
        own = dict(self._states.get(held, {}))
        if held.has_master and held in self._states:
            own[MASTER] = self._target(held).data
        extents = exchange(comm, _LABEL, [part.offset, len(part.parameter) if own else 0])
        owners = [rank for rank, (_, size) in enumerate(extents) if size]
        if not owners:
            return {}
        by_element = [
            key for key, value in own.items() if self._is_by_element(key, value, part.parameter)
        ]
        outline = {key: None if key in by_element else value for key, value in own.items()}
        outline, by_element = send(comm, (outline, by_element), owners[0])
        state: State = dict(outline)
        state.update((key, held.new_state()) for key in by_element)
        for rank in owners:
            offset, size = extents[rank]
            pieces = [flat(state[key])[offset : offset + size] for key in by_element]
            if rank == comm.rank:
                for key, piece in zip(by_element, pieces, strict=True):
                    piece.copy_(own[key])
            broadcast_tensors(comm, _LABEL, pieces, rank)
        return state

    def load(self, held: Held, state: State) -> bool:
        part, device = self._buckets.part(held), self._buckets.device
        self._states.pop(held, None)
        self._targets.pop(held, None)
        if not state or not len(part.parameter):
            return False
        own = dict(state)
        for key, value in state.items():
            if self._is_by_element(key, value, held.placeholder):
                values = held.flat_state(value)[part.offset : part.offset + len(part.parameter)]
                own[key] = values.to(device, copy=True)
            elif isinstance(value, Tensor):
                own[key] = value.to(device if self._scalars.get(key) else "cpu", copy=True)
        if (master := own.pop(MASTER, None)) is not None and held.has_master:
            self._targets[held] = master.requires_grad_()
        self._states[held] = own
        return False

    def _is_by_element(self, key: str, value: object, like: Tensor) -> bool:
        return isinstance(value, Tensor) and key not in self._scalars and value.shape == like.shape
