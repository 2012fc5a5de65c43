"""Workers outlive a signal to the whole job, so that their rank can finish its step and save."""

import contextlib
import multiprocessing
import multiprocessing.resource_tracker
import signal
from collections.abc import Callable, Iterator
from typing import Any

from libddp._signals import _Handler


def stop_signals() -> set[int]:
    """The usual ones, and those that `stop_on_signal` has claimed in this process."""
    claimed = {n for n in signal.valid_signals() if isinstance(signal.getsignal(n), _Handler)}
    return {signal.SIGTERM, signal.SIGUSR1, *claimed}


@contextlib.contextmanager
def held_back(signals: set[int], context: Any) -> Iterator[None]:
    """A worker that starts in this block gets none of the signals until it calls `catch`."""
    method = (context or multiprocessing).get_start_method()
    if method == "spawn":
        multiprocessing.resource_tracker.ensure_running()  # whose start unblocks SIGTERM
    # A fork server would hand the mask on to processes that are not ours.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, () if method == "forkserver" else signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def catch(signals: set[int], handler: Callable[[int, Any], None]) -> None:
    """Unlike SIG_IGN or a mask, a handler does not pass to the programs that a dataset runs."""
    for number in signals:
        signal.signal(number, handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
