"""Tells the error that broke a job from those that followed on the other ranks."""

from libddp._errors import AbortedError, InterruptedError, PeerLostError


def is_consequence(error: BaseException) -> bool:
    """Whether the error began with the news of another rank's end."""
    seen = {id(error)}
    while (earlier := error.__cause__ or error.__context__) and id(earlier) not in seen:
        error = earlier
        seen.add(id(error))
    return isinstance(error, PeerLostError | AbortedError | InterruptedError)
