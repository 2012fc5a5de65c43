"""What the library reports and takes, as named tuples."""

import math
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from libddp._ext import Communicator, Memory


class Info(NamedTuple):
    """The loaded library. `kernels` are those that a new communicator would use."""

    version: str
    kernels: str
    available_kernels: tuple[str, ...]
    transports: tuple[str, ...]
    shared_memory: bool
    ucx: bool
    cuda_kernels: bool


class DeviceInfo(NamedTuple):
    """CUDA and NCCL. Each text says what was found, or why nothing was; a version is then 0."""

    device_count: int
    driver_version: int
    transport_version: int
    has_kernels: bool
    driver: str
    transport: str
    kernels: str


class Setting(NamedTuple):
    """A LIBDDP_* variable. `value` is None if it is not set."""

    name: str
    value: str | None
    default: str
    meaning: str


class Failure(NamedTuple):
    """A communicator's first error.

    `rank` caused it, or is -1. `number` counts operations from 1, and is 0 if none was running.
    """

    status: int
    rank: int
    number: int
    operation: str
    message: str


class Counters(NamedTuple):
    """One rank's totals since its communicator was created.

    The network bytes also count those of all communicators with the same origin.
    """

    operations: int
    bytes_read: int
    bytes_written: int
    network_bytes_sent: int
    network_bytes_received: int
    seconds_waiting: float
    """In which operations ran while a caller waited for them."""
    seconds_overlapped: float
    """In which operations ran while no caller waited."""
    seconds_for_slowest: float
    """How much longer this rank has waited than `slowest_rank`, which has waited least."""
    slowest_rank: int
    running: int


class Operation(NamedTuple):
    """An entry of the history, with the fields of ddp_operation. `status` is 1 while it runs."""

    name: str
    number: int
    bucket_set: int
    size: int
    start: float
    seconds: float
    status: int
    dtype: str | None
    op: str | None
    peer: int
    tag: int
    communicator: int
    label: str


class Shrunk(NamedTuple):
    """The survivors' communicator, and its first rank with the most progress."""

    comm: "Communicator"
    furthest: int


class Message(NamedTuple):
    """What a recv took: its sender, its tag and its number of elements."""

    rank: int
    tag: int
    size: int


class StepResult(NamedTuple):
    """A finished step, the same on every rank. `unused` lists the tensors that no rank used."""

    step: int
    total_weight: float
    sum_of_squares: float
    max_abs: float
    not_finite: bool | None
    """None from peek() on a device, where the two numbers before it are NaN."""
    unused: tuple[int, ...]
    should_stop: bool
    stop_rank: int | None


class Optimizer(NamedTuple):
    """The settings of a group of tensors for one update, with the arithmetic of torch.optim."""

    kind: Literal["sgd", "adam", "adamw"]
    learning_rate: float
    weight_decay: float = 0.0
    """AdamW's is decoupled; the others add it to the gradient."""
    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8


class Shard(NamedTuple):
    """A rank's part of a tensor: `size` elements from `offset` on, perhaps none."""

    offset: int
    size: int
    gradient: "Memory"
    """The step's result, from finish() until the next begin()."""
    parameter: "Memory"


class ServerLoad(NamedTuple):
    """What a Server has done so far, and its memory for optimizers' state now."""

    open_sets: int
    served_sets: int
    bytes_received: int
    bytes_sent: int
    state_bytes: int


class Statistics(NamedTuple):
    """Of some arrays. If any value is infinite or NaN, both numbers are infinity.

    `tensor` and `name` are then those of the first such array, and `rank` is where it came from, as
    far as these are known.
    """

    sum_of_squares: float = 0.0
    max_abs: float = 0.0
    not_finite: bool = False
    tensor: int | None = None
    rank: int | None = None
    name: str = ""

    @property
    def norm(self) -> float:
        return math.sqrt(self.sum_of_squares)
