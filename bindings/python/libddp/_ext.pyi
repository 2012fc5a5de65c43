from collections.abc import Callable
from typing import Any, Literal, Protocol, Self, TypeAlias, final, overload

from _typeshed import ReadableBuffer

from libddp._records import Counters, Failure, Info, Setting, StepResult

class _HasDLPack(Protocol):
    @property
    def __dlpack__(self) -> Callable[..., Any]: ...

class _SetStore(Protocol):
    def set(self, key: str, value: Any, /) -> object: ...
    def get(self, key: str, /) -> object: ...

class _MappingStore(Protocol):
    def __setitem__(self, key: str, value: bytes, /) -> None: ...
    def get(self, key: str, /) -> object: ...

_Array: TypeAlias = ReadableBuffer | _HasDLPack

VERSION: str
LIBRARY_PATH: str
FUNCTIONS: tuple[str, ...]

def info() -> Info: ...
def settings() -> dict[str, Setting]: ...

@final
class Memory:
    @property
    def nbytes(self) -> int: ...
    @property
    def dtype(self) -> str | None: ...
    def __len__(self) -> int: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class Work:
    def test(self) -> bool: ...
    def wait(self, timeout: float | None = None) -> bool: ...
    def on_complete(self, callback: Callable[[BaseException | None], object], /) -> None: ...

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
    ) -> Self: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def closed(self) -> bool: ...
    @overload
    def allreduce(
        self,
        array: _Array,
        op: str = "sum",
        *,
        out: _Array | None = None,
        dtype: str | None = None,
        async_op: Literal[False] = False,
        timeout: float | None = None,
        label: str | None = None,
    ) -> None: ...
    @overload
    def allreduce(
        self,
        array: _Array,
        op: str = "sum",
        *,
        out: _Array | None = None,
        dtype: str | None = None,
        async_op: Literal[True],
        timeout: float | None = None,
        label: str | None = None,
    ) -> Work: ...
    @overload
    def allreduce(
        self,
        array: _Array,
        op: str = "sum",
        *,
        out: _Array | None = None,
        dtype: str | None = None,
        async_op: bool,
        timeout: float | None = None,
        label: str | None = None,
    ) -> Work | None: ...
    @overload
    def broadcast(
        self,
        array: _Array,
        root: int = 0,
        *,
        out: _Array | None = None,
        dtype: str | None = None,
        async_op: Literal[False] = False,
        timeout: float | None = None,
        label: str | None = None,
    ) -> None: ...
    @overload
    def broadcast(
        self,
        array: _Array,
        root: int = 0,
        *,
        out: _Array | None = None,
        dtype: str | None = None,
        async_op: Literal[True],
        timeout: float | None = None,
        label: str | None = None,
    ) -> Work: ...
    @overload
    def broadcast(
        self,
        array: _Array,
        root: int = 0,
        *,
        out: _Array | None = None,
        dtype: str | None = None,
        async_op: bool,
        timeout: float | None = None,
        label: str | None = None,
    ) -> Work | None: ...
    @overload
    def allgather(
        self,
        array: _Array,
        out: _Array,
        *,
        dtype: str | None = None,
        async_op: Literal[False] = False,
        timeout: float | None = None,
        label: str | None = None,
    ) -> None: ...
    @overload
    def allgather(
        self,
        array: _Array,
        out: _Array,
        *,
        dtype: str | None = None,
        async_op: Literal[True],
        timeout: float | None = None,
        label: str | None = None,
    ) -> Work: ...
    @overload
    def allgather(
        self,
        array: _Array,
        out: _Array,
        *,
        dtype: str | None = None,
        async_op: bool,
        timeout: float | None = None,
        label: str | None = None,
    ) -> Work | None: ...
    @overload
    def barrier(
        self,
        *,
        async_op: Literal[False] = False,
        timeout: float | None = None,
        label: str | None = None,
    ) -> None: ...
    @overload
    def barrier(
        self, *, async_op: Literal[True], timeout: float | None = None, label: str | None = None
    ) -> Work: ...
    @overload
    def barrier(
        self, *, async_op: bool, timeout: float | None = None, label: str | None = None
    ) -> Work | None: ...
    def alloc(self, nbytes: int) -> Memory: ...
    def abort(self, reason: str | None = None) -> None: ...
    def failure(self) -> Failure | None: ...
    def counters(self) -> Counters: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

@final
class Buckets:
    def __new__(
        cls,
        comm: Communicator,
        *,
        bucket_bytes: int | None = None,
        on_bucket: Callable[[int], object] | None = None,
    ) -> Self: ...
    def declare(self, name: str, count: int, dtype: str) -> int: ...
    def register(self, name: str, array: _Array, *, dtype: str | None = None) -> int: ...
    def commit(self) -> None: ...
    def tensor(self, index: int, /) -> Memory: ...
    def bucket(self, bucket: int, /) -> Memory: ...
    def bucket_of(self, index: int, /) -> int: ...
    @property
    def bucket_count(self) -> int: ...
    def begin(
        self, weight: float = 1.0, multiplier: float | None = None, loss_scale: float = 1.0
    ) -> None: ...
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
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...
