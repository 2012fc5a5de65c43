"""libddp.launch runs a function on real ranks, from a script, a module or a notebook's cell."""

import array
import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from shared_support import eventually

import libddp


def cause_of(caught):
    return str(caught.value.__cause__)


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def test_results_come_in_rank_order_and_it_can_run_again(capsys):
    def total(factor):
        comm = libddp.world()
        values = array.array("q", [factor * (comm.rank + 1)])
        comm.allreduce(values)
        sys.stdout.write("é" * 100_000 * (comm.rank == 1))
        return comm.rank, values[0]

    assert libddp.launch(total, 3, 10) == [(0, 60), (1, 60), (2, 60)]
    assert capsys.readouterr().out == "é" * 100_000
    assert libddp.launch(total, 1, 7) == [(0, 7)]
    assert libddp.launch(sys.exit, 1, 0) == [None]


def test_the_cause_is_raised_even_if_its_victims_report_sooner():
    class Broken(Exception):
        pass

    def fail():
        try:
            with libddp.Communicator() as comm:
                if comm.rank == 1:
                    raise Broken("bad sample")
                comm.barrier()
        except Broken:
            time.sleep(0.3)
            raise

    with pytest.raises(Broken, match="bad sample") as caught:
        libddp.launch(fail, 3)
    assert "rank 1 failed first" in cause_of(caught)
    assert 'raise Broken("bad sample")' in cause_of(caught)


def test_what_cannot_travel_back_is_still_reported():
    def unpicklable():
        raise ValueError(threading.Lock())

    with pytest.raises(libddp.Error, match="rank 0 raised ValueError: <unlocked"):
        libddp.launch(unpicklable, 1)
    with pytest.raises(TypeError, match="cannot pickle"):
        libddp.launch(lambda: threading.Lock(), 1)
    with pytest.raises(libddp.Error, match="rank 0 raised SystemExit: 3"):
        libddp.launch(sys.exit, 1, 3)


def test_a_killed_rank_is_named():
    def die():
        if libddp.world().rank == 1:
            signal.raise_signal(signal.SIGKILL)
        libddp.world().barrier()

    with pytest.raises(libddp.PeerLostError, match="rank 1 ended with signal 9"):
        libddp.launch(die, 2)


def test_dedicated_servers_are_started():
    (servers,) = libddp.launch(os.getenv, 1, "LIBDDP_SERVERS", servers=2)
    assert len(set(servers.split(","))) == 2


def test_the_example_of_the_page():
    page = (Path(__file__).parents[2] / "docs" / "launchers.md").read_text()
    example = page.split("```python\n")[1].split("```")[0]
    assert "assert libddp.launch(" in example
    exec(example, {})


def test_bad_calls_are_refused_before_any_rank_starts():
    for arguments, text in [
        ((None, 2), "needs a function"),
        ((print, 0), "n is 0"),
        ((print, "2"), "n is '2'"),
        ((print, 2, threading.Lock()), "Create that object inside the function"),
    ]:
        with pytest.raises(libddp.ArgumentError, match=text):
            libddp.launch(*arguments)


def test_a_module_that_launches_on_import_does_not_recur(tmp_path, monkeypatch):
    source = """import libddp, os
def work(): pass
os.environ["DEPTH"] += "."
assert len(os.environ["DEPTH"]) < 4
libddp.launch(work, 1)
"""
    (tmp_path / "eager.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("DEPTH", "")
    with pytest.raises(libddp.StateError, match="__main__"):
        import eager  # noqa: F401


SLEEPER = """import os, subprocess, sys, time, libddp
def sleep(folder):
    child = subprocess.Popen(["sleep", "200"], start_new_session=True)
    for pid in (os.getppid(), os.getpid(), child.pid):
        open(f"{folder}/{pid}", "w").close()
    time.sleep(200)
try:
    libddp.launch(sleep, 2, sys.argv[1])
except KeyboardInterrupt:
    sys.exit(40 + sum(os.path.exists(f"/proc/{pid}") for pid in os.listdir(sys.argv[1])))
"""


@pytest.mark.parametrize(
    ("send", "number", "code"),
    [(os.killpg, signal.SIGINT, 40), (os.kill, signal.SIGINT, 40), (os.kill, signal.SIGKILL, -9)],
    ids=["terminal", "caller alone", "caller killed"],
)
def test_no_process_is_left_after_ctrl_c(tmp_path, send, number, code):
    folder = tmp_path / "pids"
    folder.mkdir()
    with subprocess.Popen(
        [
            "env",
            "--default-signal=INT",
            f"TMPDIR={tmp_path}",
            sys.executable,
            "-c",
            SLEEPER,
            folder,
        ],
        start_new_session=True,
    ) as caller:
        try:
            eventually(lambda: len(os.listdir(folder)) == 5)
            send(caller.pid, number)
            assert caller.wait(60) == code
        finally:
            caller.kill()
    eventually(lambda: not any(map(is_running, os.listdir(folder))))


CELLS = [
    """import libddp
scale = 2
class Score:
    def __init__(self, rank): self.rank = rank
    def value(self): return scale * self.rank
def train():
    return Score(libddp.world().rank)""",
    "scores = libddp.launch(train, 2)",
    "scale = 5",
    "print('values', [(type(score) is Score, score.value()) for score in scores])",
    """def train():
    return 1 / (libddp.world().rank - 1)  # the line of the cell""",
    "libddp.launch(train, 2)",
    "print('again', libddp.launch(train, 1))",
]


def test_a_function_from_a_notebook_cell(tmp_path):
    shell = """import sys
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance(colors="nocolor")
for cell in sys.argv[1:]:
    shell.run_cell(cell, store_history=True)
"""
    environment = {**os.environ, "IPYTHONDIR": str(tmp_path)}
    command = [sys.executable, "-c", shell, *CELLS]
    output = subprocess.check_output(command, env=environment, text=True, timeout=200)
    assert "values [(True, 0), (True, 5)]" in output
    assert "rank 1 failed first" in output and "# the line of the cell" in output
    assert "ZeroDivisionError: division by zero" in output
    assert "again [-1.0]" in output
