"""The program of each rank: `python -m libddp._launch.rank FOLDER`."""

import contextlib
import os
import sys
import threading
from pathlib import Path

from libddp._blame import Raised
from libddp._launch.parcels import read_call, write_outcome

_SECONDS_TO_EXIT = 5


def main(folder: Path) -> int:
    rank, pid = int(os.environ["RANK"]), os.getpid()
    classes: list[type] = []
    try:
        function, args, classes = read_call(folder)
        try:
            result = function(*args)
        except SystemExit as request:
            if request.code or os.getpid() != pid:
                raise
            result = None
        write_outcome(folder / f"{rank}.result", result, classes)
        return 0
    except BaseException as error:
        if os.getpid() != pid:
            raise
        raised = Raised.of(error, rank)
        with contextlib.suppress(Exception):  # not every exception can be pickled
            write_outcome(folder / f"{rank}.exception", error, classes)
        write_outcome(folder / f"{rank}.raised", raised, [])
    # The job ends only when this process does, and a thread of the function's could prevent that.
    deadline = threading.Timer(_SECONDS_TO_EXIT, os._exit, [1])
    deadline.daemon = True
    deadline.start()
    return 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
