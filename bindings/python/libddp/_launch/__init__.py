"""Runs a function on local ranks."""

from collections.abc import Callable
from typing import Any, TypeVar

from libddp._errors import ArgumentError

_Result = TypeVar("_Result")


def launch(function: Callable[..., _Result], n: int, *args: Any, servers: int = 0) -> list[_Result]:
    """Calls `function(*args)` on `n` new processes of one job, and returns each rank's result.

    The function may come from a notebook cell. If ranks fail, this raises the exception of the one
    that failed first, with that rank's traceback as its cause. No process outlives the call.
    `servers` starts so many dedicated servers, as `ddp run --servers` does.
    """
    if not callable(function):
        raise ArgumentError(
            f"launch needs a function, not a {type(function).__name__}. Write launch(train, 2), "
            "without calling train."
        )
    for name, count, least in (("n", n, 1), ("servers", servers, 0)):
        if not isinstance(count, int) or isinstance(count, bool) or not least <= count <= 4096:
            raise ArgumentError(f"{name} is {count!r}. Pass a whole number from {least} to 4096.")
    # Only now, so that `import libddp` stays quick and needs no other package.
    from libddp._launch.caller import call_on_ranks

    return call_on_ranks(function, args, n, servers)
