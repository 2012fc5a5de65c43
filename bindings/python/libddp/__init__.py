"""Distributed training for any framework: collectives and gradient buckets over libddp's C ABI."""

from libddp import _ext, _paths
from libddp._errors import (
    AbortedError,
    ArgumentError,
    Error,
    ExcludedError,
    ForkedError,
    InterruptedError,
    MismatchError,
    PeerLostError,
    ResourceError,
    SettingError,
    StateError,
    StepCancelled,
    SystemCallError,
    TimeoutError,
    UnsupportedError,
)
from libddp._ext import Buckets, Communicator, Group, Memory, Work, info, settings
from libddp._records import Counters, Failure, Info, Message, Operation, Setting, Shrunk, StepResult
from libddp._world import world

__all__ = [
    "AbortedError",
    "ArgumentError",
    "Buckets",
    "Communicator",
    "Counters",
    "Error",
    "ExcludedError",
    "Failure",
    "ForkedError",
    "Group",
    "Info",
    "InterruptedError",
    "Memory",
    "Message",
    "MismatchError",
    "Operation",
    "PeerLostError",
    "ResourceError",
    "Setting",
    "SettingError",
    "Shrunk",
    "StateError",
    "StepCancelled",
    "StepResult",
    "SystemCallError",
    "TimeoutError",
    "UnsupportedError",
    "Work",
    "__version__",
    "header_path",
    "info",
    "library_path",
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
