"""The ProcessGroup and the Backend that torch gets, and how they are made."""

import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import libddp

from . import _internals, _planners
from ._channel import Channel
from ._internals import PrefixStore, Store
from ._methods import Methods

NAME = "ddp"


@_internals.never_traced
class Backend(Methods, _internals.BackendBase):
    def __init__(self, channel: Channel, timeout: timedelta) -> None:
        super().__init__(channel.comm.rank, channel.comm.size)
        self.channel = channel
        self.settings = self.Options(NAME, timeout)

    @property
    def options(self) -> Any:
        return self.settings

    def getBackendName(self) -> str:
        return NAME

    def operations_done(self) -> int:
        return self.channel.comm.counters().operations

    def set_timeout(self, timeout: timedelta) -> None:
        self.settings = self.Options(NAME, timeout)
        self.channel.set_timeout(timeout)

    def monitored_barrier(self, timeout: Any, wait_all_ranks: bool = False) -> None:
        """Every barrier names all the ranks that are late. C++ passes options, Python a time."""
        options = dist.BarrierOptions()
        options.timeout = timeout if isinstance(timeout, timedelta) else timeout.timeout
        options.asyncOp = False
        self.channel.collective(_planners.barrier, options)

    def split(self, store: Store, ranks: list[int], options: Any) -> "Backend | None":
        if self.rank() not in ranks:
            return None
        timeout = _internals.timeout_in(options)
        return Backend(self.channel.derive(ranks, timeout), timeout)

    def supports_tensor_alloc(self, device: torch.device | int) -> bool:
        # DDP's reducer asks with an index, and in 2.15 could not then call allocate_tensor.
        return isinstance(device, torch.device) and device.type == "cpu"

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self.channel.arena.empty(size, dtype)

    def eager_connect_single_device(self, device: torch.device | None) -> None:
        self.channel.attach(device)

    def get_error(self) -> Any:
        failure = self.channel.comm.failure()
        if failure is None:
            return _internals.ErrorType.SUCCESS
        timed_out = failure.status == libddp.TimeoutError.status
        return _internals.ErrorType.TIMEOUT if timed_out else _internals.ErrorType.COMM_ERROR

    def abort(self) -> None:
        self.channel.comm.abort("its process group was aborted")

    def shutdown(self) -> None:
        self.channel.close()


@_internals.never_traced
class Group(Methods, _internals.GroupBase):
    """Takes Python's calls itself: that is faster, and callers get our own Work and errors."""

    def __init__(self, store: Store, backend: Backend) -> None:
        super().__init__(store, backend.rank(), backend.size())
        self.channel = backend.channel
        self.backend = backend
        _internals.attach_backend(self, backend)

    def getBackendName(self) -> str:
        return NAME

    def split_group(
        self,
        new_ranks: list[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: Any = None,
        group_desc: str | None = None,
        device_types: Any = None,
    ) -> "Group | None":
        store = PrefixStore(f"{group_name}/", self.get_group_store())
        options = Backend.Options(NAME, timeout) if timeout else self.backend.options
        backend = self.backend.split(store, new_ranks, options)
        if backend is None:
            return None
        group = Group(store, backend)
        group.channel.attach(self.bound_device_id)
        _internals.name_group(group, group_name or "", group_desc or f"{self.group_desc}:split")
        return group


def _own_channel(group: dist.ProcessGroup | None) -> Channel | None:
    backend = None if group is None else _internals.backend_of(group)
    return backend.channel if isinstance(backend, Backend) else None


def create(options: _internals.CreationOptions, backend_options: object) -> Group | Backend:
    """torch calls this on each member of a new group."""
    world = _own_channel(dist.group.WORLD)
    if world is not None and options.global_ranks_in_group:
        channel = world.derive(options.global_ranks_in_group, options.timeout)
    else:
        rank, size = options.group_rank, options.group_size
        channel = Channel.join(options.store, rank, size, options.timeout)
    backend = Backend(channel, options.timeout)
    if not _internals.HAS_PYTHON_BACKENDS:
        group = Group(options.store, backend)
        group.bound_device_id = _internals.device_being_bound()
        return group
    unfinished = options.process_group
    # A Group would take the other devices' tensors too.
    if unfinished is None or _internals.has_other_backends(unfinished):
        return backend
    group = Group(unfinished.get_group_store(), backend)
    group.bound_device_id = unfinished.bound_device_id
    return group


_companions: "weakref.WeakKeyDictionary[object, Channel]" = weakref.WeakKeyDictionary()


def channel_of(group: dist.ProcessGroup | None) -> Channel:
    """None means torch's default group or, without one, libddp.world().

    A group of another backend gets a companion, so the first call for it is collective.
    """
    group = group or dist.group.WORLD
    if isinstance(group, Group):
        return group.channel
    if group is None:
        return Channel(libddp.world(), None)
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group is {group!r}. Pass a process group that this rank is in, or None.")
    channel = _own_channel(group) or _companions.get(group)
    if channel is None:
        store = PrefixStore("libddp/", group.get_group_store())
        channel = Channel.join(store, group.rank(), group.size(), dist.default_pg_timeout)
        _companions[group] = channel
    return channel
