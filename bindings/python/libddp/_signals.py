"""Turns signals into a request to stop."""

import os
import signal
import threading
from collections.abc import Sequence

from libddp._errors import ArgumentError, StateError
from libddp._ext import Communicator
from libddp._world import latest


def stop_on_signal(comm: Communicator, numbers: Sequence[int]) -> None:
    catchable = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
    for number in numbers:
        if not isinstance(number, int) or number not in catchable:
            raise ArgumentError(
                f"{number!r} is no signal that can be caught. Pass one such as signal.SIGUSR1."
            )
    if threading.current_thread() is not threading.main_thread():
        raise StateError("Python sets signal handlers only on the main thread. Call this there.")
    for number in numbers or (signal.SIGTERM, signal.SIGUSR1):
        handler = signal.getsignal(number)
        if not isinstance(handler, _Handler) or handler.pid != os.getpid():
            handler = _Handler(number)
            signal.signal(number, handler)
        handler.communicators.append(comm)


class _Handler:
    """It returns, so a call that the signal interrupts goes on."""

    def __init__(self, number: int) -> None:
        self.communicators: list[Communicator] = []
        self.pid = os.getpid()
        self._previous = signal.getsignal(number) or signal.SIG_DFL

    def __call__(self, number: int, frame: object) -> None:
        if os.getpid() == self.pid:
            listening = [comm for comm in map(latest, self.communicators) if not comm.closed]
            for comm in listening:
                comm.request_stop()
            if listening:
                return
        elif number != signal.SIGTERM:
            # A loader's worker must outlive a signal to the whole job, but not its terminate().
            return
        signal.signal(number, self._previous)
        signal.raise_signal(number)
