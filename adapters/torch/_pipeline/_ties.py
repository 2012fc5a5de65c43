"""Parameters and buffers that several stages have in common."""

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from libddp import Communicator, UnsupportedError
from libddp.pipeline._grid import Grid

from .. import _internals
from .._device import stream_of
from .._inventory import grad_dtype
from .._wire import broadcast_tensors, capsule_of

Named = Callable[[nn.Module], Iterable[tuple[str, Tensor]]]
Tie = dict[int, str]  # a tensor's name on each stage that has it


def find_ties(parts: Sequence[nn.Sequential], named: Named) -> list[Tie]:
    found: dict[int, Tie] = {}
    for stage, part in enumerate(parts):
        for name, tensor in named(part):
            found.setdefault(id(tensor), {})[stage] = name
    return [tie for tie in found.values() if len(tie) > 1]


def refuse_aliases(parts: Sequence[nn.Sequential]) -> None:
    """One process would train these as one, but they need not even have the same shape."""
    spans = sorted(
        (str(p.device), p.data_ptr(), p.data_ptr() + p.nbytes, id(p), stage, name)
        for stage, part in enumerate(parts)
        for name, p in part.named_parameters()
        if p.requires_grad and not p.is_meta and not nn.parameter.is_lazy(p) and p.numel()
    )
    for place, (device, _, end, key, stage, name) in enumerate(spans):
        for its_device, start, _, its_key, its_stage, other in itertools.islice(
            spans, place + 1, None
        ):
            if its_device != device or start >= end:
                break
            if its_key != key and its_stage != stage:
                raise UnsupportedError(
                    f"'{name}' on stage {stage} and '{other}' on stage {its_stage} are two "
                    "parameters in the same memory. To tie them, assign one Parameter to both."
                )


class _Copy(NamedTuple):
    """This stage's, of the tie at `place`."""

    place: int
    name: str
    ranks: list[int]
    comm: Communicator

    @property
    def label(self) -> str:
        return f"libddp.torch tied parameter {self.place}"


class Ties:
    """Each stage trains its own copy of a tied parameter, with the sum of their gradients."""

    def __init__(
        self, grid: Grid, parts: Sequence[nn.Sequential], parameters: list[Tie], buffers: list[Tie]
    ) -> None:
        self._module = module = parts[grid.stage]
        own = set(map(id, module.parameters()))
        self._foreign = weakref.WeakValueDictionary(
            (name, p) for part in parts for name, p in part.named_parameters() if id(p) not in own
        )
        self._copies: list[_Copy] = []
        comms: dict[tuple[int, ...], Communicator] = {}
        for place, tie in enumerate(parameters):
            if grid.stage in tie:
                if tuple(tie) not in comms:
                    comms[tuple(tie)] = grid.among(list(tie))
                ranks = [grid.rank_of(stage) for stage in tie]
                self._copies.append(_Copy(place, tie[grid.stage], ranks, comms[tuple(tie)]))
        for copy in self._copies:
            broadcast_tensors(copy.comm, copy.label, [module.get_parameter(copy.name)], 0)
        self._buffers = [tie[grid.stage] for tie in buffers if grid.stage in tie]

    def repeated(self) -> set[str]:
        """The parameters that an earlier stage has too."""
        return {copy.name for copy in self._copies if copy.comm.rank > 0}

    def with_gradients(self) -> list[int]:
        return [
            c.place for c in self._copies if self._module.get_parameter(c.name).grad is not None
        ]

    def sum_gradients(self, with_gradients: Sequence[Any]) -> None:
        """Takes each rank's `with_gradients()`. A gradient that no stage has stays None."""
        for copy in self._copies:
            if not any(copy.place in with_gradients[rank] for rank in copy.ranks):
                continue
            parameter = self._module.get_parameter(copy.name)
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter, dtype=grad_dtype(parameter))
            elif parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
            gradient = parameter.grad
            flat = gradient.contiguous()
            values = torch.view_as_real(flat) if flat.is_complex() else flat
            copy.comm.allreduce(capsule_of(values), label=copy.label, stream=stream_of(flat.device))
            if flat is not gradient:
                gradient.copy_(flat)
            increment_version(gradient)

    def watch(self) -> Callable[[], None]:
        """Returns a check of the passes since, for the ties that cannot be kept."""
        foreign = dict(self._foreign.items())
        for parameter in foreign.values():
            parameter.grad = None
        buffers = {name: self._module.get_buffer(name) for name in self._buffers}
        versions = {name: _internals.version(buffer) for name, buffer in buffers.items()}

        def check() -> None:
            for name, parameter in foreign.items():
                if parameter.grad is not None:
                    raise UnsupportedError(
                        f"This stage used '{name}', which belongs to another. To tie it, make it "
                        "an attribute of the layer that uses it."
                    )
            for name, buffer in buffers.items():
                now = self._module.get_buffer(name)
                if now is not buffer or _internals.version(now) != versions[name]:
                    raise UnsupportedError(
                        f"The forward pass changed the buffer '{name}', which another stage has "
                        "too. Keep its layers on one stage, or give each a buffer of its own."
                    )

        return check
