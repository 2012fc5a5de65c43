"""The communication methods that torch calls on a ProcessGroup or a Backend."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from . import _planners
from ._channel import Channel, Planner
from ._internals import ALIASES, WITHOUT_TRAMPOLINE, AllgatherOptions, never_traced
from ._work import CombinedWork, Work

_COLLECTIVES: dict[Planner, type] = {
    _planners.allreduce: dist.AllreduceOptions,
    _planners.allreduce_coalesced: dist.AllreduceCoalescedOptions,
    _planners.reduce: dist.ReduceOptions,
    _planners.broadcast: dist.BroadcastOptions,
    _planners.allgather: AllgatherOptions,
    _planners.allgather_coalesced: AllgatherOptions,
    _planners.all_gather_single: AllgatherOptions,
    _planners.all_gather_single_coalesced: AllgatherOptions,
    _planners.gather: dist.GatherOptions,
    _planners.gather_single: dist.GatherOptions,
    _planners.scatter: dist.ScatterOptions,
    _planners.reduce_scatter: dist.ReduceScatterOptions,
    _planners.reduce_scatter_single: dist.ReduceScatterOptions,
    _planners.reduce_scatter_single_coalesced: dist.ReduceScatterOptions,
    _planners.all_to_all_single: dist.AllToAllOptions,
    _planners.alltoall: dist.AllToAllOptions,
    _planners.barrier: dist.BarrierOptions,
}


class Methods:
    """It also has a method for each of _COLLECTIVES."""

    channel: Channel

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> Work:
        return self.channel.message(_planners.send, tensors, dstRank, tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> Work:
        return self.channel.message(_planners.recv, tensors, srcRank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self.channel.message(_planners.recv, tensors, None, tag)

    recvAnysource = recv_anysource

    # Only a GPU's sends and receives can deadlock on their order, so only those are held back.

    def start_coalescing(self, device: object = None) -> None:
        self.channel.collected = []

    def end_coalescing(self, device: object = None) -> Work:
        return CombinedWork(self.channel.end_coalescing())


class _Expander(dist.ProcessGroup):
    """Lets torch's own overloads turn a call such as `allreduce(tensor, op)` into its full form."""

    arguments: tuple[Any, ...]

    def record(self, *arguments: Any) -> Work:
        self.arguments = arguments
        return Work([])


def _expand(name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
    expander = _Expander(0, 1)
    getattr(dist.ProcessGroup, name)(expander, *arguments, **keywords)
    return expander.arguments


def _method_for(planner: Planner, options_type: type) -> Callable[..., Work]:
    name = planner.__name__

    def method(self: Methods, *arguments: Any, opts: Any = None, **keywords: Any) -> Work:
        if keywords:
            arguments = _expand(name, arguments, keywords | ({"opts": opts} if opts else {}))
        elif opts is not None:
            arguments = (*arguments, opts)
        elif not arguments or not isinstance(arguments[-1], options_type):
            is_full = name in WITHOUT_TRAMPOLINE
            arguments = (*arguments, options_type()) if is_full else _expand(name, arguments, {})
        if planner is _planners.barrier:
            return self.channel.barrier(*arguments)
        return self.channel.collective(planner, *arguments)

    return method


for _planner, _options_type in _COLLECTIVES.items():
    setattr(Methods, _planner.__name__, _method_for(_planner, _options_type))
    setattr(_Expander, _planner.__name__, _Expander.record)
for _alias, _name in ALIASES.items():
    setattr(Methods, _alias, getattr(Methods, _name))
never_traced(Methods)
