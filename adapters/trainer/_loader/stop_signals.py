"""Workers outlive a signal to the whole job, so that their rank can finish its step and save."""

import signal

from libddp._signals import _Handler


def stop_signals() -> set[int]:
    """The usual ones, and those that `stop_on_signal` has claimed in this process."""
    claimed = {n for n in signal.valid_signals() if isinstance(signal.getsignal(n), _Handler)}
    return {signal.SIGTERM, signal.SIGUSR1, *claimed}
