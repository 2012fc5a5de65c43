"""What to install when an adapter's import fails."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        error.add_note(f"Install what it needs: in libddp's clone, run pip install '.[{extra}]'.")
        raise
