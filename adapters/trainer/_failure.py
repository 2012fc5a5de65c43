"""Ends all ranks when one raises, with that rank's traceback first."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType

from libddp import AbortedError, Communicator, Error

_SHOWN = "_libddp_shown"
_SEE_ABOVE = "its traceback has the details"

_Hook = Callable[[type[BaseException], BaseException, TracebackType | None], object]


@contextlib.contextmanager
def failing_together(
    communicators: Callable[[], Iterable[Communicator]],
    shared: tuple[type[BaseException], ...] = (),
) -> Iterator[None]:
    """The others would wait for as long as this rank lives, if something caught its exception.

    An exception in `shared` is one that all ranks raise together, so it needs no abort.
    """
    try:
        yield
    except shared:
        raise
    except BaseException as error:
        _abort([comm for comm in communicators() if not comm.closed], error)
        raise


def _abort(comms: list[Communicator], error: BaseException) -> None:
    if not comms or comms[0].size == 1:
        return
    is_own = not isinstance(error, Error) or not any(comm.failure() for comm in comms)
    reason = str(error)
    if is_own:
        reason = f"{type(error).__name__}: {error}"
        if isinstance(error, Exception) and not hasattr(error, _SHOWN):
            # Before the abort, so that no other rank has anything to say yet.
            text = "".join(traceback.format_exception(error))
            sys.stderr.write(f"Rank {comms[0].job_rank()} has failed:\n{text}")
            sys.stderr.flush()
            error.__dict__[_SHOWN] = True
            reason = f"{reason[:200]} ({_SEE_ABOVE})"
    for comm in comms:
        with contextlib.suppress(Error):
            comm.abort(reason)


class _OneTraceback:
    """An excepthook that leaves the failed rank's traceback as the only one."""

    def __init__(self, usual: _Hook) -> None:
        self._usual = usual

    def __call__(
        self, kind: type[BaseException], error: BaseException, frames: TracebackType | None
    ) -> None:
        if hasattr(error, _SHOWN) or (isinstance(error, AbortedError) and _SEE_ABOVE in str(error)):
            sys.stderr.write("".join(traceback.format_exception_only(error)))
        else:
            self._usual(kind, error, frames)


def print_tracebacks_once() -> None:
    # Another hook may report errors somewhere, and should see them all.
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = _OneTraceback(sys.excepthook)
