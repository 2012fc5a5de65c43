"""Notices writes to parameters, which a server would not see and would then undo."""

from collections.abc import Iterable

from .. import _internals
from ._holding import Held, HoldingBuckets


class Changes:
    """A write through `.data` or NumPy moves no version, so a sample is compared too."""

    def __init__(self, buckets: HoldingBuckets) -> None:
        self._watched = buckets.held if buckets.has_servers else {}
        self._marks: dict[str, tuple[int, bytes] | None] = {}
        self.forget()

    def forget(self) -> None:
        self._marks = {name: _mark(held) for name, held in self._watched.items()}

    def note(self, names: Iterable[str]) -> None:
        self._marks.update(dict.fromkeys(names))

    def found(self) -> list[str]:
        return [name for name, held in self._watched.items() if _mark(held) != self._marks[name]]


def _mark(held: Held) -> tuple[int, bytes]:
    parameter = held.parameter()
    return 0 if parameter is None else _internals.version(parameter), held.place.sample()
