"""Starts `ddp` in a session of its own, and watches what its ranks do."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

from shared_support import eventually

PATIENCE = 60

# Ranks talk to the test and to each other through files in the working directory.
PRELUDE = """\
import os, signal, sys, time
rank = int(os.environ["RANK"])
def announce(name):
    with open(f"{name}.new", "w") as file:
        file.write(str(os.getpid()))
    os.rename(f"{name}.new", name)
def await_file(name):
    while not os.path.exists(name):
        time.sleep(0.01)
    return int(open(name).read() or 0)
def await_exit(name):
    pid = await_file(name)
    while os.path.exists(f"/proc/{pid}"):
        time.sleep(0.01)
"""


def script(source):
    return [sys.executable, "-S", "-c", PRELUDE + textwrap.dedent(source)]


def state_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return None


def is_gone(pid):
    return state_of(pid) in (None, "Z")


def finish(process, stdin=None):
    output, errors = process.communicate(stdin, timeout=PATIENCE)
    texts = [(data or b"").decode(errors="replace") for data in (output, errors)]
    return subprocess.CompletedProcess(process.args, process.returncode, *texts)


class Jobs:
    def __init__(self, ddp, folder):
        self.ddp, self.folder, self.processes = ddp, folder, []

    def start(self, *arguments, command=None, env=None, **options):
        variables = {**os.environ, **(env or {})}
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(
            [str(word) for word in (*(command or [self.ddp]), *arguments)],
            cwd=self.folder,
            env={name: str(value) for name, value in variables.items() if value is not None},
            start_new_session=True,
            **(streams | options),
        )
        self.processes.append(process)
        return process

    def run(self, *arguments, input=None, **options):
        return finish(self.start(*arguments, **options), input)

    def pid(self, name):
        """Waits for a process to announce itself."""
        eventually((self.folder / name).exists)
        return int((self.folder / name).read_text())

    def stop_all(self):
        for process in self.processes:
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
