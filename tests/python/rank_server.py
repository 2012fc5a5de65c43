"""The fork server behind the run_ranks fixture.

It imports the modules named on its command line once. Then, for each line of JSON on its input, it
forks the ranks, sees them to their end, and answers with their exit codes.
"""

import ast
import atexit
import contextlib
import faulthandler
import gc
import importlib
import json
import os
import pickle
import select
import signal
import sys
import time
import traceback
import types
from pathlib import Path

from _pytest.assertion.rewrite import rewrite_asserts

SECONDS_AFTER_A_FAILURE = 5


def compile_test_module(path):
    source = Path(path).read_bytes()
    tree = ast.parse(source, path)
    rewrite_asserts(tree, source, path)
    return compile(tree, path, "exec")


def load_test_module(name, code):
    """Gives the module the name that it has under pytest, which pickles refer to."""
    parts = name.split(".")
    for length in range(1, len(parts) + 1):
        prefix = ".".join(parts[:length])
        sys.modules.setdefault(prefix, types.ModuleType(prefix))
    sys.modules[name].__file__ = code.co_filename
    exec(code, vars(sys.modules[name]))


def be_rank(request, code, rank):
    folder = Path(request["folder"])
    status = 1
    try:
        os.setsid()
        with open(os.devnull) as nothing, open(folder / f"{rank}.log", "a") as log:
            os.dup2(nothing.fileno(), 0)
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        sys.stdout.reconfigure(line_buffering=True)
        faulthandler.enable()
        faulthandler.register(signal.SIGUSR2)
        # A shell starts background jobs with SIGINT ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.environ.clear()
        os.environ.update(request["environments"][rank])
        os.chdir(request["cwd"])
        sys.path[:] = request["path"]
        load_test_module(request["module"], code)
        function, args = pickle.loads((folder / "call").read_bytes())
        (folder / f"{rank}.result").write_bytes(pickle.dumps(function(*args)))
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        # Exit handlers run, but not the interpreter's teardown, which is slow with torch.
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def exit_code(pid):
    """Leaves the process unreaped, so that its id cannot be reused before its group is killed."""
    ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if ended is None:
        return None
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


def supervise(pids, request):
    deadline = time.monotonic() + request["timeout"]
    while True:
        pytest_left = select.select([sys.stdin], [], [], 0.005)[0]
        codes = [exit_code(pid) for pid in pids]
        if any(code and rank not in request["killed"] for rank, code in enumerate(codes)):
            deadline = min(deadline, time.monotonic() + SECONDS_AFTER_A_FAILURE)
        if None not in codes or pytest_left:
            return codes
        if time.monotonic() > deadline:
            for pid in pids:
                os.kill(pid, signal.SIGUSR2)  # prints where each thread is
            time.sleep(0.5)
            return codes


def run_job(request):
    code = compile_test_module(request["source"])
    pids = []
    try:
        for rank in range(len(request["environments"])):
            pids.append(os.fork() or be_rank(request, code, rank))
        return supervise(pids, request)
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def main():
    with contextlib.redirect_stdout(sys.stderr):
        for name in sys.argv[1:]:
            importlib.import_module(name)
    gc.freeze()  # or each rank's first collection would copy all inherited pages
    while line := sys.stdin.readline():
        print(json.dumps(run_job(json.loads(line))), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
