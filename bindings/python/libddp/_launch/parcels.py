"""The files in which a call goes to the ranks and its outcomes come back."""

import linecache
import marshal
import pickle
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from libddp._errors import ArgumentError, StateError

try:
    import cloudpickle
except ImportError:
    raise ImportError("libddp.launch needs cloudpickle. Run `pip install cloudpickle`.") from None

_is_loading = False


class _CallPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.classes: list[type] = []

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, types.CodeType):  # cloudpickle would drop the name of its file
            return marshal.loads, (marshal.dumps(value),)
        how = super().reducer_override(value)
        if isinstance(value, type) and how is not NotImplemented:
            self.classes.append(value)
        return how


def write_call(folder: Path, function: Callable[..., Any], args: tuple[Any, ...]) -> list[type]:
    """Returns the classes that went by value, which the outcomes name by their place in the list.

    Sent back by value, they would replace the caller's methods with copies of stale globals.
    """
    if _is_loading:
        raise StateError(
            "A rank imported a module that calls libddp.launch, which would never end. Put that "
            'call under `if __name__ == "__main__":`.'
        )
    # Cells have no file, and so no time of change. Tracebacks need their lines.
    cells = {name: entry for name, entry in linecache.cache.copy().items() if entry[1:2] == (None,)}
    with open(folder / "call", "wb") as file:
        pickle.dump((sys.path, sys.argv, cells), file)
        pickler = _CallPickler(file)
        try:
            pickler.dump((function, args))
        except (pickle.PicklingError, TypeError, RuntimeError) as error:
            raise ArgumentError(
                f"The function, an argument or a global that it uses cannot be sent to the ranks: "
                f"{error}. Create that object inside the function."
            ) from error
        classes = list(pickler.classes)
        pickler.dump(classes)
    return classes


def read_call(folder: Path) -> tuple[Callable[..., Any], tuple[Any, ...], list[type]]:
    global _is_loading
    with open(folder / "call", "rb") as file:
        sys.path[:], sys.argv[:], cells = pickle.load(file)
        linecache.cache.update(cells)
        unpickler = pickle.Unpickler(file)
        _is_loading = True
        function, args = unpickler.load()
        _is_loading = False
        return function, args, unpickler.load()


def write_outcome(path: Path, value: object, classes: list[type]) -> None:
    places = {id(kind): place for place, kind in enumerate(classes)}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: object) -> int | None:
            return places.get(id(value))

    partial = path.with_name(f"partial-{path.name}")
    with open(partial, "wb") as file:
        Pickler(file).dump(value)
    partial.rename(path)


def read_outcome(path: Path, classes: list[type]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> type:
            return classes[place]

    with open(path, "rb") as file:
        return Unpickler(file).load()
