"""The exception of this package."""

from libddp import Error


class CheckpointError(Error):
    """A checkpoint cannot be written, is damaged, or does not fit what it is loaded into."""


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
