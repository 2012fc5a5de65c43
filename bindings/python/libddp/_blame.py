"""Brings a rank's exception to the process that started the job."""

import time
import traceback
from typing import NamedTuple

from libddp._errors import AbortedError, Error, InterruptedError, PeerLostError


class RankTraceback(Exception):
    """The cause of an exception that a rank raised, which shows where."""

    __module__ = "libddp"


class Raised(NamedTuple):
    """What a rank raised. The least of several is the one that broke the job."""

    is_consequence: bool
    time: float
    rank: int
    summary: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "Raised":
        now, summary = time.time(), traceback.format_exception_only(error)[0].strip()
        text = "".join(traceback.format_exception(error))
        return cls(_is_consequence(error), now, rank, summary, text)

    def as_exception(self, original: object) -> Exception:
        """`original` is the exception itself, if it survived pickling."""
        if isinstance(original, Exception):  # not SystemExit, which would end the caller
            error = original
        else:
            error = Error(f"rank {self.rank} raised {self.summary}")
        error.__cause__ = RankTraceback(f"rank {self.rank} failed first.\n{self.traceback}")
        return error


def _is_consequence(error: BaseException) -> bool:
    """Whether the error began with the news of another rank's end."""
    seen = {id(error)}
    while (earlier := error.__cause__ or error.__context__) and id(earlier) not in seen:
        error = earlier
        seen.add(id(error))
    return isinstance(error, PeerLostError | AbortedError | InterruptedError)
