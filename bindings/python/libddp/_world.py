"""The process's default communicator."""

import os
import sys
import threading

from libddp._errors import StateError
from libddp._ext import Communicator

LOADER_WORKER = "libddp loader worker"


def _refuse_in_loader_worker() -> None:
    """A spawned worker has its rank's variables, and would wait to join as that rank."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.current_process().name.startswith(LOADER_WORKER):
        raise StateError(
            "A loader's worker cannot join the job. Put the script's work under "
            "`if __name__ == '__main__':`, and read the rank in the dataset's __init__."
        )


def latest(comm: Communicator) -> Communicator:
    """What has become of a communicator after all shrinks."""
    while comm.successor is not None:
        comm = comm.successor
    return comm


class _World:
    def __init__(self) -> None:
        self.communicator: Communicator | None = None
        self.reset_lock()

    def reset_lock(self) -> None:
        # Reentrant, so that a signal handler gets an error where it would wait for its own thread.
        self.lock = threading.RLock()
        self.joining = False

    def get(self) -> Communicator:
        with self.lock:
            if self.joining:
                raise StateError("libddp.world() was called while this thread is still joining.")
            if self.communicator is not None:
                self.communicator = latest(self.communicator)
            if self.communicator is None or self.communicator.closed:
                _refuse_in_loader_worker()
                try:
                    self.joining = True
                    self.communicator = Communicator()
                finally:
                    self.joining = False
            return self.communicator


_world = _World()
os.register_at_fork(after_in_child=_world.reset_lock)


def has_failed() -> bool:
    """Whether the default communicator exists and has failed. Never joins."""
    comm = _world.communicator and latest(_world.communicator)
    return comm is not None and not comm.closed and comm.failure() is not None


def world() -> Communicator:
    """The default communicator, which is closed at exit.

    The first call joins the launcher's ranks and so is collective, as is the first after close().
    After its shrink(), this gives the survivors' communicator.
    """
    return _world.get()
