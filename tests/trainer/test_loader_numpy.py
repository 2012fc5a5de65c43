"""The loader of JAX programs, with its own workers."""

import collections
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import libddp
from libddp.trainer import get_loader

Pair = collections.namedtuple("Pair", "left right")

PROGRAM = """
import os, signal, sys
import numpy as np
import libddp
from libddp.trainer import get_loader

class Noisy:
    def __len__(self):
        return 21

    def __getitem__(self, index):
        return index, np.random.rand(), os.getpid()

def samples(loader):
    return [(index.tolist(), noise.tolist()) for index, noise, _ in loader]

if __name__ != "__main__":
    os.kill(os.getpid(), signal.SIGTERM)  # while a worker is still starting
else:
    here, there = (get_loader(Noisy(), 4, shuffle=True, num_workers=n) for n in (0, 2))
    assert samples(here) == samples(there)
    next(iter(here))
    for pid in next(iter(there))[2]:  # leaves work under way
        assert pid != os.getpid()
        os.kill(pid, signal.SIGTERM)
    assert samples(here) == samples(there)
    assert "torch" not in sys.modules
    unfinished = iter(there)
    next(unfinished)
    print("done")
"""


def run_program(folder, text):
    (folder / "program.py").write_text(text)
    command = [sys.executable, folder / "program.py"]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


def test_workers_change_no_sample_and_end_with_the_program(tmp_path):
    done = run_program(tmp_path, PROGRAM)
    assert (done.returncode, done.stdout, done.stderr) == (0, "done\n", "")


def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    program = "from libddp.trainer import get_loader\nlist(get_loader(range(4), num_workers=1))"
    done = run_program(tmp_path, program)
    assert done.returncode == 1 and "A loader's worker cannot join the job" in done.stderr


def test_samples_are_stacked_inside_their_containers():
    samples = [{"x": np.full(3, n, np.float32), "y": Pair(n, [0.5, f"s{n}"])} for n in range(2)]
    (batch,) = get_loader(samples, 2, framework="numpy")
    assert batch["x"].dtype == np.float32 and batch["x"].tolist() == [[0] * 3, [1] * 3]
    assert batch["y"].left.tolist() == [0, 1]
    assert batch["y"].right[0].tolist() == [0.5, 0.5] and batch["y"].right[1] == ["s0", "s1"]
    for ragged in [np.zeros(2), np.zeros(3)], [[1], [1, 2]]:
        with pytest.raises(libddp.ArgumentError, match="collate_fn that pads"):
            list(get_loader(ragged, 2, framework="numpy"))


class Failing:
    def __init__(self, dies):
        self.dies = dies

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index == 5 and self.dies:
            os.kill(os.getpid(), signal.SIGKILL)
        return 1 / (5 - index)


class Counting:
    def __iter__(self):
        return iter(range(11))


def use_forked_workers():
    options = {"num_workers": 2, "multiprocessing_context": "fork", "framework": "numpy"}
    for dies, message in (False, r"(?s)worker 1 raised.*ZeroDivisionError"), (True, "exit code -9"):
        with pytest.raises(libddp.Error, match=message):
            list(get_loader(Failing(dies), replica=(0, 1), **options))
    loader = get_loader(Counting(), 2, **options)
    return [[batch.tolist() for batch in loader] for _ in range(2)]


def test_workers_read_streams_and_report_their_failures(run_ranks):
    assert run_ranks(2, use_forked_workers, preload=("numpy",)) == [
        [[[0, 1], [4, 5], [8, 9]]] * 2,
        [[[2, 3], [6, 7], [10]]] * 2,
    ]
