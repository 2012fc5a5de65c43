"""Every private name of torch that the backend depends on, and what differs between releases."""

import sys
from collections.abc import Callable
from datetime import timedelta
from types import FunctionType
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch._C._dynamo import eval_frame

Class = TypeVar("Class", bound=type)

CPU = torch.device("cpu")
CUDA = torch.device("cuda")

# Before this, only a ProcessGroup can be written in Python, and it stands in for its Backend.
HAS_PYTHON_BACKENDS = torch.__version__ >= "2.14.0a0"
CAN_SWAP_MEMORY = hasattr(torch.UntypedStorage, "_swap_data_ptr_")

AllgatherOptions = c10d.AllgatherOptions
CreationOptions = c10d._DistributedBackendOptions
ErrorType = c10d.ErrorType
# These are public, but torch.distributed hides them from type checkers.
GradBucket = c10d.GradBucket
PrefixStore = c10d.PrefixStore
Store = c10d.Store

# Older names of a process group's methods, which programs still call.
ALIASES = {
    "_allgather_base": "all_gather_single",
    "_reduce_scatter_base": "reduce_scatter_single",
    "allgather_into_tensor_coalesced": "all_gather_single_coalesced",
    "alltoall_base": "all_to_all_single",
    "gather_into_tensor": "gather_single",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_single_coalesced",
}
# C++ hands these straight to the Backend, past any override in a ProcessGroup.
WITHOUT_TRAMPOLINE = {"allgather_coalesced", "gather_single"}


def never_traced(cls: Class) -> Class:
    """Hides the methods from torch.compile, as those of a C++ class are, at no cost per call."""
    skip = eval_frame._FrameAction.SKIP
    for method in vars(cls).values():
        if isinstance(method, FunctionType):
            method._torchdynamo_disable = True  # type: ignore[attr-defined]
            strategy = eval_frame._FrameExecStrategy(skip, skip)
            eval_frame.set_code_exec_strategy(method.__code__, strategy)
    return cls


@never_traced
class WorkBase(dist.Work):
    def _source_rank(self) -> int:
        return self.source_rank()


class _PlainBackend:
    """What torch's Python code asks of a Backend. C++ never sees this one."""

    class Options:
        def __init__(self, backend: str, timeout: timedelta) -> None:
            self.backend = backend
            self._timeout = timeout

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def name(self) -> str:
        return self.getBackendName()  # type: ignore[attr-defined,no-any-return]


class _PlainBackendHolder:
    """For a ProcessGroup with a _PlainBackend: what C++ would have passed on to a real one."""

    backend: Any
    _name = _description = ""

    @property
    def _device_types(self) -> list[torch.device]:
        return [CPU, CUDA]

    def _get_backend(self, device: torch.device) -> Any:
        return self.backend

    def _get_sequence_number_for_group(self) -> int:
        return int(self.backend.operations_done())

    def _set_sequence_number_for_group(self) -> None:
        """libddp numbers its operations itself."""

    def _start_coalescing(self, device: torch.device) -> None:
        self.backend.start_coalescing(device)

    def _end_coalescing(self, device: torch.device) -> Any:
        return self.backend.end_coalescing(device)

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def set_timeout(self, timeout: timedelta) -> None:
        self.backend.set_timeout(timeout)

    def abort(self) -> None:
        self.backend.abort()

    def shutdown(self) -> None:
        self.backend.shutdown()


if TYPE_CHECKING or HAS_PYTHON_BACKENDS:
    _Backend = c10d.Backend

    class GroupBase(dist.ProcessGroup):
        pass
else:
    _Backend = _PlainBackend

    class GroupBase(_PlainBackendHolder, dist.ProcessGroup):
        def __init__(self, store: Store, rank: int, size: int) -> None:
            dist.ProcessGroup.__init__(self, rank, size)  # the form with a store takes no subclass
            self._store = store

        def get_group_store(self) -> Store:
            return self._store


class BackendBase(_Backend):
    # In 2.15, reading an inherited property recurses until the stack overflows.
    supports_splitting = True
    supports_coalescing = False
    supports_shrinking = False
    supports_reconfigure = False
    supports_window = False
    supports_abort_hooks = False
    _supports_time_estimate = False

    def operations_done(self) -> int:
        raise NotImplementedError

    def _get_sequence_number_for_group(self) -> int:
        return self.operations_done()

    def _set_sequence_number_for_group(self) -> None:
        """libddp numbers its operations itself."""

    def perform_nocolor_split(self, device: torch.device) -> None:
        """Only the members take part in making a group."""


def timeout_in(options: c10d.Backend.Options) -> timedelta:
    return options._timeout


def attach_backend(group: dist.ProcessGroup, backend: BackendBase) -> None:
    if not HAS_PYTHON_BACKENDS:
        return
    for device in CPU, CUDA:
        group._register_backend(device, dist.ProcessGroup.BackendType.CUSTOM, backend)
    group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)


def name_group(group: dist.ProcessGroup, name: str, description: str) -> None:
    group._set_group_name(name)  # type: ignore[arg-type]
    group._set_group_desc(description)


def backend_of(group: dist.ProcessGroup) -> object:
    return group._get_backend(CPU) if CPU in group._device_types else None


def has_other_backends(group: dist.ProcessGroup) -> bool:
    """For a group that torch is still building, as from "cpu:ddp,cuda:nccl"."""
    return bool(group._device_types) or group.name() != "custom"


def device_being_bound() -> torch.device | None:
    """The `device_id` of the group that torch is making, which older releases do not pass on."""
    frame = sys._getframe(1).f_back
    return None if frame is None else frame.f_locals.get("device_id")


def group_named(name: str) -> dist.ProcessGroup:
    return c10d._resolve_process_group(name)  # type: ignore[arg-type]


def view_for_readers(future: "torch.futures.Future[Any]") -> "torch.futures.Future[Any]":
    """Up to 2.15, C++ takes the argument of set_exception for the value, and DDP crashes on it."""
    return future if hasattr(future, "_set_exception") else future.then(lambda done: done.wait())


def typed_future(tensors: list[Tensor]) -> "torch.futures.Future[Any]":
    """A completed future that C++ sees as a list of tensors, not as a Python object."""
    return torch._C.fork(lambda: tensors)  # type: ignore[return-value]


# The functions from which DDP's reducer runs: in a backward pass, and on a rank that has joined.
_REDUCER_CALLERS = ("_engine_run_backward", "_match_all_reduce_for_bwd_pass")
_FRAMES_TO_BATCH = 6


def frames_below_reducer() -> int | None:
    """For the caller: 0 if C++ called it, more in a comm hook, and None outside of both."""
    frame, count = sys._getframe(1).f_back, 0
    while frame is not None and frame.f_code.co_name not in _REDUCER_CALLERS:
        frame, count = frame.f_back, count + 1
    # Autograd's thread for a GPU has no frame of the call that started the pass.
    return None if frame is None and torch._C._current_graph_task_id() == -1 else count


def batch_goes_on() -> bool:
    """Whether batch_isend_irecv is making this call, and will make another.

    It would say so by coalescing, but then also returns one Work for all the CPU's messages.
    """
    frame = sys._getframe(1).f_back
    for _ in range(_FRAMES_TO_BATCH):
        if frame is None:
            break
        if frame.f_code.co_name == "batch_isend_irecv" and "reqs" in frame.f_locals:
            return len(frame.f_locals["reqs"]) + 1 < len(frame.f_locals["p2p_op_list"])
        frame = frame.f_back
    return False


def raw_stream(device_index: int) -> int:
    """As torch.cuda.current_stream().cuda_stream, which takes microseconds."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def premultiplier(op: dist.ReduceOp) -> float | Tensor:
    factor: float | Tensor = op.factor if hasattr(op, "factor") else op.__getstate__()[1]  # type: ignore[index]
    return factor


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    return tensor._indices(), tensor._values()


def swap_memory(one: torch.UntypedStorage, other: torch.UntypedStorage) -> None:
    """Every view of either storage follows."""
    one._swap_data_ptr_(other)  # type: ignore[attr-defined]


def keep_in_order(operator: Callable[..., Any]) -> None:
    """Stops the compiler from dropping, repeating or reordering calls of a custom operator."""
    if hasattr(operator, "register_effect"):
        operator.register_effect(torch.library.EffectType.ORDERED)  # type: ignore[attr-defined]
