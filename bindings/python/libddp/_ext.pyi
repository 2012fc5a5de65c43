from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol, Self, TypeAlias, TypedDict, Unpack, final, overload

from _typeshed import ReadableBuffer, StrOrBytesPath

from libddp._records import (
    Counters,
    DeviceInfo,
    Failure,
    Info,
    Message,
    Operation,
    Optimizer,
    ServerLoad,
    Setting,
    Shard,
    Shrunk,
    Statistics,
    StepResult,
)
from libddp._scaler import LossScaler

class _HasDLPack(Protocol):
    @property
    def __dlpack__(self) -> Callable[..., Any]: ...

class _HasCudaArray(Protocol):
    @property
    def __cuda_array_interface__(self) -> Any: ...

class _SetStore(Protocol):
    def set(self, key: str, value: Any, /) -> object: ...
    def get(self, key: str, /) -> object: ...

class _MappingStore(Protocol):
    def __setitem__(self, key: str, value: bytes, /) -> None: ...
    def get(self, key: str, /) -> object: ...

class _Ints(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...

class _Placed(TypedDict, total=False):
    stream: Any
    device: int | None

class _Pass(_Placed, total=False):
    dtype: str | None
    unscale: LossScaler | None

class _Transfer(_Pass, total=False):
    out_dtype: str | None

class _Common(_Placed, total=False):
    timeout: float | None
    label: str | None

class _Typed(_Common, total=False):
    dtype: str | None

class _Blocking(_Typed, total=False):
    async_op: Literal[False]

class _Async(_Typed):
    async_op: bool

_Array: TypeAlias = ReadableBuffer | _HasDLPack | _HasCudaArray
_Arrays: TypeAlias = list[Any] | tuple[_Array, ...] | dict[str, Any]
_By: TypeAlias = float | Literal["value"]
_Blocks: TypeAlias = _Array | list[Any]
# The Any stands for what the blocking call returns, should async_op turn out to be false.
_Started: TypeAlias = Work | Any

VERSION: str
LIBRARY_PATH: str
FUNCTIONS: tuple[str, ...]

@overload
def scale_tensors(
    arrays: _Arrays, factor: float = 1.0, *, statistics: None = None, **options: Unpack[_Pass]
) -> Statistics: ...
@overload
def scale_tensors(
    arrays: _Arrays, factor: float = 1.0, *, statistics: _Array, **options: Unpack[_Pass]
) -> None: ...
@overload
def copy_tensors(
    arrays: _Arrays,
    out: _Arrays,
    factor: float = 1.0,
    *,
    statistics: None = None,
    **options: Unpack[_Transfer],
) -> Statistics: ...
@overload
def copy_tensors(
    arrays: _Arrays,
    out: _Arrays,
    factor: float = 1.0,
    *,
    statistics: _Array,
    **options: Unpack[_Transfer],
) -> None: ...
@overload
def add_tensors(
    arrays: _Arrays,
    out: _Arrays,
    factor: float = 1.0,
    *,
    statistics: None = None,
    **options: Unpack[_Transfer],
) -> Statistics: ...
@overload
def add_tensors(
    arrays: _Arrays,
    out: _Arrays,
    factor: float = 1.0,
    *,
    statistics: _Array,
    **options: Unpack[_Transfer],
) -> None: ...
def clip_tensors(
    arrays: _Arrays,
    limit: float,
    statistics: Statistics | _Array,
    *,
    by: _By = 2,
    dtype: str | None = None,
    **options: Unpack[_Placed],
) -> None: ...
def pipeline_schedule(
    schedule: int, stages: int, stage: int, micro_batches: int, /
) -> list[tuple[int, int]]: ...
def pipeline_split_batch(samples: int, micro_batches: int, /) -> list[int]: ...
def pipeline_split_layers(costs: list[float], stages: int, /) -> list[int]: ...
def server_create(address: str | None, token: str | None, /) -> tuple[object, str]: ...
def server_load(server: object, /) -> ServerLoad: ...
def scaler_create() -> object: ...
def scaler_get(scaler: object, /) -> tuple[Any, ...]: ...
def scaler_set(scaler: object, state: tuple[Any, ...], /) -> None: ...
def scaler_update(scaler: object, statistics: Statistics, /) -> None: ...
def scaler_move(scaler: object, device: int, stream: Any, /) -> Memory: ...
def scaler_update_on_device(
    scaler: object, statistics: _Array, device: int, stream: Any, /
) -> None: ...
def scaler_save(scaler: object, /) -> bytes: ...
def scaler_load(scaler: object, saved: bytes, /) -> None: ...
def lend(comm: Communicator, recall: int, settle: Callable[[], object], /) -> int: ...
def sampler_steps(fields: tuple[int, ...], /) -> int: ...
def sampler_batch(fields: tuple[int, ...], step: int, rank: int, /) -> list[int]: ...
def shut_down() -> None: ...
def info() -> Info: ...
def device_info() -> DeviceInfo: ...
def settings() -> dict[str, Setting]: ...

@final
class Memory:
    @property
    def nbytes(self) -> int: ...
    @property
    def dtype(self) -> str | None: ...
    @property
    def device(self) -> int | None: ...
    @property
    def stream(self) -> int: ...
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...
    def __dlpack__(self, **options: Any) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __len__(self) -> int: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class Work:
    def test(self) -> bool: ...
    def wait(self, timeout: float | None = None) -> bool: ...
    def wait_on_stream(self, stream: Any, /) -> None: ...
    def on_complete(self, callback: Callable[[BaseException | None], object], /) -> None: ...
    @property
    def messages(self) -> tuple[Message, ...]: ...

@final
class Communicator:
    def __new__(
        cls,
        *,
        rank: int | None = None,
        size: int | None = None,
        address: str | None = None,
        store: _SetStore | _MappingStore | None = None,
        timeout: float | None = None,
        token: str | None = None,
    ) -> Self: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def closed(self) -> bool: ...
    @property
    def successor(self) -> Communicator | None: ...
    @overload
    def allreduce(
        self,
        array: _Array,
        op: str = "sum",
        *,
        out: _Array | None = None,
        **options: Unpack[_Blocking],
    ) -> None: ...
    @overload
    def allreduce(
        self,
        array: _Array,
        op: str = "sum",
        *,
        out: _Array | None = None,
        **options: Unpack[_Async],
    ) -> _Started: ...
    @overload
    def reduce(
        self,
        array: _Array,
        op: str = "sum",
        root: int = 0,
        *,
        out: _Array | None = None,
        **options: Unpack[_Blocking],
    ) -> None: ...
    @overload
    def reduce(
        self,
        array: _Array,
        op: str = "sum",
        root: int = 0,
        *,
        out: _Array | None = None,
        **options: Unpack[_Async],
    ) -> _Started: ...
    @overload
    def broadcast(
        self,
        array: _Array,
        root: int = 0,
        *,
        out: _Array | None = None,
        **options: Unpack[_Blocking],
    ) -> None: ...
    @overload
    def broadcast(
        self, array: _Array, root: int = 0, *, out: _Array | None = None, **options: Unpack[_Async]
    ) -> _Started: ...
    @overload
    def allgather(self, array: _Array, out: _Array, **options: Unpack[_Blocking]) -> None: ...
    @overload
    def allgather(self, array: _Array, out: _Array, **options: Unpack[_Async]) -> _Started: ...
    @overload
    def reduce_scatter(
        self, array: _Array, out: _Array, op: str = "sum", **options: Unpack[_Blocking]
    ) -> None: ...
    @overload
    def reduce_scatter(
        self, array: _Array, out: _Array, op: str = "sum", **options: Unpack[_Async]
    ) -> _Started: ...
    @overload
    def gather(
        self, array: _Array, out: _Array | None = None, root: int = 0, **options: Unpack[_Blocking]
    ) -> None: ...
    @overload
    def gather(
        self, array: _Array, out: _Array | None = None, root: int = 0, **options: Unpack[_Async]
    ) -> _Started: ...
    @overload
    def scatter(
        self, array: _Array | None, out: _Array, root: int = 0, **options: Unpack[_Blocking]
    ) -> None: ...
    @overload
    def scatter(
        self, array: _Array | None, out: _Array, root: int = 0, **options: Unpack[_Async]
    ) -> _Started: ...
    @overload
    def alltoall(self, array: _Array, out: _Array, **options: Unpack[_Blocking]) -> None: ...
    @overload
    def alltoall(self, array: _Array, out: _Array, **options: Unpack[_Async]) -> _Started: ...
    @overload
    def allgatherv(
        self,
        array: _Array,
        out: _Blocks,
        counts: _Ints | None = None,
        *,
        offsets: _Ints | None = None,
        **options: Unpack[_Blocking],
    ) -> None: ...
    @overload
    def allgatherv(
        self,
        array: _Array,
        out: _Blocks,
        counts: _Ints | None = None,
        *,
        offsets: _Ints | None = None,
        **options: Unpack[_Async],
    ) -> _Started: ...
    @overload
    def reduce_scatterv(
        self,
        array: _Blocks,
        out: _Array,
        counts: _Ints | None = None,
        op: str = "sum",
        *,
        offsets: _Ints | None = None,
        **options: Unpack[_Blocking],
    ) -> None: ...
    @overload
    def reduce_scatterv(
        self,
        array: _Blocks,
        out: _Array,
        counts: _Ints | None = None,
        op: str = "sum",
        *,
        offsets: _Ints | None = None,
        **options: Unpack[_Async],
    ) -> _Started: ...
    @overload
    def gatherv(
        self,
        array: _Array,
        out: _Blocks | None = None,
        counts: _Ints | None = None,
        root: int = 0,
        *,
        offsets: _Ints | None = None,
        **options: Unpack[_Blocking],
    ) -> None: ...
    @overload
    def gatherv(
        self,
        array: _Array,
        out: _Blocks | None = None,
        counts: _Ints | None = None,
        root: int = 0,
        *,
        offsets: _Ints | None = None,
        **options: Unpack[_Async],
    ) -> _Started: ...
    @overload
    def scatterv(
        self,
        array: _Blocks | None,
        out: _Array,
        counts: _Ints | None = None,
        root: int = 0,
        *,
        offsets: _Ints | None = None,
        **options: Unpack[_Blocking],
    ) -> None: ...
    @overload
    def scatterv(
        self,
        array: _Blocks | None,
        out: _Array,
        counts: _Ints | None = None,
        root: int = 0,
        *,
        offsets: _Ints | None = None,
        **options: Unpack[_Async],
    ) -> _Started: ...
    @overload
    def alltoallv(
        self,
        array: _Blocks,
        out: _Blocks,
        counts: _Ints | None = None,
        out_counts: _Ints | None = None,
        *,
        offsets: _Ints | None = None,
        out_offsets: _Ints | None = None,
        **options: Unpack[_Blocking],
    ) -> None: ...
    @overload
    def alltoallv(
        self,
        array: _Blocks,
        out: _Blocks,
        counts: _Ints | None = None,
        out_counts: _Ints | None = None,
        *,
        offsets: _Ints | None = None,
        out_offsets: _Ints | None = None,
        **options: Unpack[_Async],
    ) -> _Started: ...
    @overload
    def barrier(self, *, async_op: Literal[False] = False, **options: Unpack[_Common]) -> None: ...
    @overload
    def barrier(self, *, async_op: bool, **options: Unpack[_Common]) -> _Started: ...
    @overload
    def send(
        self, array: _Array, dest: int, tag: int = 0, **options: Unpack[_Blocking]
    ) -> None: ...
    @overload
    def send(
        self, array: _Array, dest: int, tag: int = 0, **options: Unpack[_Async]
    ) -> _Started: ...
    @overload
    def recv(
        self,
        out: _Array,
        source: int | None = None,
        tag: int | None = None,
        *,
        allow_fewer: bool = False,
        **options: Unpack[_Blocking],
    ) -> Message: ...
    @overload
    def recv(
        self,
        out: _Array,
        source: int | None = None,
        tag: int | None = None,
        *,
        allow_fewer: bool = False,
        **options: Unpack[_Async],
    ) -> _Started: ...
    def group(self, *, async_op: bool = False) -> Group: ...
    @overload
    def split(self, colour: int, key: int = 0) -> Communicator: ...
    @overload
    def split(self, colour: None, key: int = 0) -> None: ...
    def subset(self, ranks: _Ints) -> Communicator: ...
    def host(self, rank: int | None = None) -> int: ...
    def job_rank(self, rank: int | None = None) -> int: ...
    def alloc(self, nbytes: int, *, device: int | None = None) -> Memory: ...
    def attach_device(self, device: int, /) -> None: ...
    @property
    def device_transport(self) -> Literal["nccl", "staged"] | None: ...
    def synchronize(self) -> None: ...
    def abort(self, reason: str | None = None) -> None: ...
    def refuse(self, reason: str, /) -> None: ...
    def failure(self) -> Failure | None: ...
    def counters(self) -> Counters: ...
    def history(self) -> list[Operation]: ...
    def write_timeline(self, path: StrOrBytesPath, /) -> None: ...
    def shrink(self, progress: int = 0, *, timeout: float | None = None) -> Shrunk: ...
    def request_stop(self) -> None: ...
    def should_stop(self) -> bool: ...
    def stop_on_signal(self, *signals: int) -> None: ...
    def rank_zero_first(self) -> AbstractContextManager[None]: ...
    def check_replicas(self, arrays: _Arrays, /) -> None: ...
    def combine_statistics(self, statistics: Statistics, /) -> Statistics: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

@final
class Group:
    def allreduce(
        self,
        array: _Array,
        op: str = "sum",
        *,
        out: _Array | None = None,
        **options: Unpack[_Typed],
    ) -> None: ...
    def reduce(
        self,
        array: _Array,
        op: str = "sum",
        root: int = 0,
        *,
        out: _Array | None = None,
        **options: Unpack[_Typed],
    ) -> None: ...
    def broadcast(
        self, array: _Array, root: int = 0, *, out: _Array | None = None, **options: Unpack[_Typed]
    ) -> None: ...
    def allgather(self, array: _Array, out: _Array, **options: Unpack[_Typed]) -> None: ...
    def reduce_scatter(
        self, array: _Array, out: _Array, op: str = "sum", **options: Unpack[_Typed]
    ) -> None: ...
    def gather(
        self, array: _Array, out: _Array | None = None, root: int = 0, **options: Unpack[_Typed]
    ) -> None: ...
    def scatter(
        self, array: _Array | None, out: _Array, root: int = 0, **options: Unpack[_Typed]
    ) -> None: ...
    def alltoall(self, array: _Array, out: _Array, **options: Unpack[_Typed]) -> None: ...
    def allgatherv(
        self,
        array: _Array,
        out: _Blocks,
        counts: _Ints | None = None,
        *,
        offsets: _Ints | None = None,
        **options: Unpack[_Typed],
    ) -> None: ...
    def reduce_scatterv(
        self,
        array: _Blocks,
        out: _Array,
        counts: _Ints | None = None,
        op: str = "sum",
        *,
        offsets: _Ints | None = None,
        **options: Unpack[_Typed],
    ) -> None: ...
    def gatherv(
        self,
        array: _Array,
        out: _Blocks | None = None,
        counts: _Ints | None = None,
        root: int = 0,
        *,
        offsets: _Ints | None = None,
        **options: Unpack[_Typed],
    ) -> None: ...
    def scatterv(
        self,
        array: _Blocks | None,
        out: _Array,
        counts: _Ints | None = None,
        root: int = 0,
        *,
        offsets: _Ints | None = None,
        **options: Unpack[_Typed],
    ) -> None: ...
    def alltoallv(
        self,
        array: _Blocks,
        out: _Blocks,
        counts: _Ints | None = None,
        out_counts: _Ints | None = None,
        *,
        offsets: _Ints | None = None,
        out_offsets: _Ints | None = None,
        **options: Unpack[_Typed],
    ) -> None: ...
    def barrier(self, **options: Unpack[_Common]) -> None: ...
    def send(self, array: _Array, dest: int, tag: int = 0, **options: Unpack[_Typed]) -> None: ...
    def recv(
        self,
        out: _Array,
        source: int | None = None,
        tag: int | None = None,
        *,
        allow_fewer: bool = False,
        **options: Unpack[_Typed],
    ) -> None: ...
    @property
    def work(self) -> Work: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

_Strategy: TypeAlias = Literal[
    "allreduce", "sharded", "sharded_gradients", "parameter_server", "byteps"
]
_Groups: TypeAlias = Optimizer | list[Optimizer] | tuple[Optimizer, ...] | None
_GroupOf: TypeAlias = Sequence[int | None] | None

@final
class Buckets:
    def __new__(
        cls,
        comm: Communicator,
        *,
        bucket_bytes: int | None = None,
        on_bucket: Callable[[int], object] | None = None,
        compression: str | None = None,
        error_feedback: bool = False,
        reduce: Callable[[int, Memory], object] | None = None,
        reduce_comm: Communicator | None = None,
        device: int | None = None,
        strategy: _Strategy = "allreduce",
        staleness: int | None = 0,
        servers: str | None = None,
        shared_servers: int | None = None,
    ) -> Self: ...
    def declare(self, name: str, count: int, dtype: str) -> int: ...
    def register(self, name: str, array: _Array, *, dtype: str | None = None) -> int: ...
    def commit(self) -> None: ...
    def gradient(self, index: int, /) -> Memory: ...
    def bucket(self, bucket: int, /) -> Memory: ...
    def bucket_of(self, index: int, /) -> int: ...
    @property
    def bucket_count(self) -> int: ...
    def watch(self, index: int, parameter: _Array | None) -> None: ...
    def next_watched(self) -> int | None: ...
    def begin(
        self,
        weight: float = 1.0,
        multiplier: float | None = None,
        loss_scale: float = 1.0,
        *,
        scaler: LossScaler | None = None,
    ) -> None: ...
    def set_stream(self, stream: Any, /) -> None: ...
    def ready(self, index: int, /) -> None: ...
    @overload
    def finish(self, *, async_op: Literal[False] = False) -> None: ...
    @overload
    def finish(self, *, async_op: Literal[True]) -> Work: ...
    @overload
    def finish(self, *, async_op: bool) -> Work | None: ...
    @overload
    def cancel(self, *, async_op: Literal[False] = False) -> None: ...
    @overload
    def cancel(self, *, async_op: Literal[True]) -> Work: ...
    @overload
    def cancel(self, *, async_op: bool) -> Work | None: ...
    def result(self) -> StepResult: ...
    def peek(self) -> StepResult: ...
    def device_statistics(self) -> Memory: ...
    def statistics(self) -> Statistics: ...
    def clip(self, limit: float, statistics: Statistics | None = None, *, by: _By = 2) -> None: ...
    def residual(self, index: int, /) -> Memory | None: ...
    def parameter(self, index: int, /) -> Memory: ...
    def shard(self, index: int, /) -> Shard: ...
    @overload
    def update(
        self, groups: _Groups = None, group_of: _GroupOf = None, *, async_op: Literal[False] = False
    ) -> None: ...
    @overload
    def update(
        self, groups: _Groups = None, group_of: _GroupOf = None, *, async_op: Literal[True]
    ) -> Work: ...
    @overload
    def update(
        self, groups: _Groups = None, group_of: _GroupOf = None, *, async_op: bool
    ) -> Work | None: ...
    def gather_state(
        self,
        index: int,
        *,
        master: _Array | None = None,
        first_moment: _Array | None = None,
        second_moment: _Array | None = None,
    ) -> int: ...
    def load_state(
        self,
        index: int,
        updates: int = 0,
        *,
        master: _Array | None = None,
        first_moment: _Array | None = None,
        second_moment: _Array | None = None,
    ) -> None: ...
    @property
    def state_bytes(self) -> int: ...
    def settle(self) -> None: ...
    @property
    def lost_workers(self) -> tuple[int, ...]: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...
