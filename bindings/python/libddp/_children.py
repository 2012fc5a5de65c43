"""Closes the communicators of a child of multiprocessing, which ends without exit handlers.

The other ranks would take that end for a crash.
"""

import sys

from libddp._ext import shut_down

_AFTER_QUEUES = -100  # finalizers of higher priority run first
_is_arranged = False


def close_at_end() -> None:
    """Runs whenever a communicator is created. Imports nothing: a child has the module already."""
    global _is_arranged
    util = sys.modules.get("multiprocessing.util")
    if util is None or _is_arranged:
        return
    _is_arranged = True

    def finalize() -> None:
        if sys.modules["multiprocessing"].parent_process() is not None:
            shut_down()

    def register(_: object) -> None:
        util.Finalize(None, finalize, exitpriority=_AFTER_QUEUES)

    register(None)
    util.register_after_fork(sys.modules[__name__], register)  # a new child forgets finalizers
