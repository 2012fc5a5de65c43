"""Distributed training for any framework: collectives and gradient buckets over libddp's C ABI."""

from libddp import _built as _built  # first, since all else needs the extension
from libddp import _ext, _paths, pipeline
from libddp._errors import (
    AbortedError,
    ArgumentError,
    DeviceError,
    Error,
    ExcludedError,
    ForkedError,
    InterruptedError,
    MismatchError,
    NotFiniteError,
    PeerLostError,
    ResourceError,
    SettingError,
    StateError,
    StepCancelled,
    SystemCallError,
    TimeoutError,
    UnsupportedError,
)
from libddp._ext import (
    Buckets,
    Communicator,
    Group,
    Memory,
    Work,
    add_tensors,
    clip_tensors,
    copy_tensors,
    device_info,
    info,
    scale_tensors,
    settings,
)
from libddp._launch import launch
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
from libddp._sampler import Sampler
from libddp._scaler import LossScaler, ScalerState
from libddp._server import Server
from libddp._world import world

__all__ = [
    "AbortedError",
    "ArgumentError",
    "Buckets",
    "Communicator",
    "Counters",
    "DeviceError",
    "DeviceInfo",
    "Error",
    "ExcludedError",
    "Failure",
    "ForkedError",
    "Group",
    "Info",
    "InterruptedError",
    "LossScaler",
    "Memory",
    "Message",
    "MismatchError",
    "NotFiniteError",
    "Operation",
    "Optimizer",
    "PeerLostError",
    "ResourceError",
    "Sampler",
    "ScalerState",
    "Server",
    "ServerLoad",
    "Setting",
    "SettingError",
    "Shard",
    "Shrunk",
    "StateError",
    "Statistics",
    "StepCancelled",
    "StepResult",
    "SystemCallError",
    "TimeoutError",
    "UnsupportedError",
    "Work",
    "__version__",
    "add_tensors",
    "clip_tensors",
    "copy_tensors",
    "device_info",
    "header_path",
    "info",
    "launch",
    "library_path",
    "pipeline",
    "scale_tensors",
    "settings",
    "world",
]

__version__: str = _ext.VERSION


def library_path() -> str:
    """The libddp.so.1 that this process has loaded."""
    return _ext.LIBRARY_PATH


def header_path() -> str:
    """The ddp_abi.h that came with the package."""
    return _paths.installed_file("include", "ddp_abi.h")
