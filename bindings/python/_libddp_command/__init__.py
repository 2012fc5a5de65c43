"""The `ddp` console script. It stands outside the libddp package so as not to import that."""

import os
import signal
import sys


def find_executable() -> str:
    for finder in sys.meta_path:
        spec = finder.find_spec("libddp", None)
        for folder in (spec and spec.submodule_search_locations) or ():
            path = os.path.join(folder, "bin", "ddp")
            if os.path.exists(path):
                return path
    sys.exit("ddp: the libddp package has no bin/ddp. Reinstall it with pip.")


def main() -> None:
    # Python ignores these at start-up, and the ranks would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)

    # In an environment that is not activated, `python` must still be the one that has libddp.
    folder = os.path.dirname(sys.executable)
    path = os.environ.get("PATH", os.defpath)
    if path.split(os.pathsep)[0] != folder:
        os.environ["PATH"] = folder + os.pathsep + path if path else folder

    executable = find_executable()
    try:
        os.execv(executable, ["ddp", *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"ddp: cannot run {executable}: {error.strerror}. Reinstall libddp with pip.")
