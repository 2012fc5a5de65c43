"""One order on all ranks for collectives that come from a future's callbacks.

A comm hook such as PowerSGD chains further collectives to its first. They would race with the next
bucket's, which the backward pass submits from another thread. NCCL's futures run their callbacks at
once, so hooks expect the chain to come first, and here the next bucket waits for it.
"""

import contextlib
import threading
from collections.abc import Iterator


class _Thread(threading.local):
    depth = 0


_thread = _Thread()


def is_in_callback() -> bool:
    return _thread.depth > 0


@contextlib.contextmanager
def running_callbacks() -> Iterator[None]:
    _thread.depth += 1
    try:
        yield
    finally:
        _thread.depth -= 1


class CallbackOrder:
    def __init__(self) -> None:
        self.awaited: list[threading.Event] = []

    def hold(self) -> threading.Event | None:
        """Holds the next collective back until the event is set. A chain's own go on."""
        if is_in_callback():
            return None
        event = threading.Event()
        self.awaited.append(event)
        return event

    def take_turn(self) -> None:
        while self.awaited and not is_in_callback():
            self.awaited[0].wait()
            del self.awaited[:1]
