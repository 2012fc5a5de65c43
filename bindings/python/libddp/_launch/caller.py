"""The calling side of launch: sends the call, and returns or raises what became of it."""

import contextlib
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from libddp._blame import Raised
from libddp._errors import PeerLostError
from libddp._launch.job import run_job
from libddp._launch.parcels import read_outcome, write_call


def call_on_ranks(
    function: Callable[..., Any], args: tuple[Any, ...], size: int, servers: int
) -> list[Any]:
    with tempfile.TemporaryDirectory(prefix="libddp-launch-") as name:
        folder = Path(name)
        classes = write_call(folder, function, args)
        options = ["-n", str(size), *(["--servers", str(servers)] if servers else [])]
        code = run_job([*options, sys.executable, "-P", "-m", "libddp._launch.rank", name])
        results = [folder / f"{rank}.result" for rank in range(size)]
        if code == 0 and all(path.exists() for path in results):
            return [read_outcome(path, classes) for path in results]

        failures: list[Raised] = sorted(read_outcome(path, []) for path in folder.glob("*.raised"))
        error = _exception(folder, failures[0], classes) if failures else None
        # A rank that raises exits with 1. Any other code is that of a rank that ended before it.
        if error and code == 1 and not failures[0].is_consequence:
            raise error
        ended = {failure.rank for failure in failures}
        silent = [rank for rank in range(size) if rank not in ended and not results[rank].exists()]
        if error and code == 1 and not silent:
            raise error
        raise PeerLostError(_describe_crash(code, silent)) from error


def _exception(folder: Path, raised: Raised, classes: list[type]) -> Exception:
    error = None
    with contextlib.suppress(Exception):
        error = read_outcome(folder / f"{raised.rank}.exception", classes)
    return raised.as_exception(error)


def _describe_crash(code: int, silent: list[int]) -> str:
    number = -code if code < 0 else code - 128
    how = f"exit code {code}"
    if number in signal.valid_signals():
        how = f"signal {number} ({signal.strsignal(number)})"
    who = f"rank {silent[0]}" if len(silent) == 1 else "A process of the job"
    return f"{who} ended with {how}, and raised nothing. See the last line of `ddp run` above."
