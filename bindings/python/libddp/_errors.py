"""One exception for each ddp_status."""

import builtins


class Error(RuntimeError):
    """The base of libddp's exceptions. `status` is the value of the C library's ddp_status."""

    status: int = -1


class StepCancelled(Error):
    """A rank cancelled the step. Its gradients are undefined, and the next step may begin."""

    status = 2


class ArgumentError(Error, ValueError):
    """An argument is of the wrong kind or out of range."""

    status = 3


class StateError(Error):
    """The call is out of order, or its object is closed."""

    status = 4


class SettingError(Error):
    """A LIBDDP_* or launcher variable is malformed or missing."""

    status = 5


class UnsupportedError(Error):
    """The request is valid, but this library cannot serve it."""

    status = 6


class ResourceError(Error):
    """Memory, descriptors or another limit ran out."""

    status = 7


class SystemCallError(Error):
    """The operating system failed."""

    status = 8


class TimeoutError(Error, builtins.TimeoutError):
    """A rank did not arrive in time."""

    status = 9


class PeerLostError(Error):
    """A rank that the operation needs has exited or left."""

    status = 10


class MismatchError(Error):
    """The ranks disagree about a call or a model."""

    status = 11


class InterruptedError(Error):
    """A signal ended a blocking call, here or on another rank."""

    status = 12


class AbortedError(Error):
    """A rank aborted, or closed something with work pending."""

    status = 13


class ForkedError(Error):
    """The object belongs to the parent of this process."""

    status = 14


class ExcludedError(Error):
    """A shrink went on without this rank, or found no majority."""

    status = 15


class NotFiniteError(Error):
    """Gradients keep overflowing although the loss scale is at its floor."""

    status = 16


class DeviceError(Error):
    """The CUDA driver or NCCL failed."""

    status = 17


_BY_STATUS = {kind.status: kind for kind in Error.__subclasses__()}

for _kind in (Error, *_BY_STATUS.values()):
    _kind.__module__ = "libddp"  # the name that tracebacks show


def error_for_status(status: int, message: str) -> Error:
    # A newer library may have statuses that this package does not know.
    error = _BY_STATUS.get(status, Error)(message)
    error.status = status
    return error
