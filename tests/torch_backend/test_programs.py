"""Whole programs, from the interpreter's start to its end."""

import json
from pathlib import Path

import pytest
from backend_support import run_python

PROGRAMS = Path(__file__).parent / "programs"

pytestmark = pytest.mark.slow


def test_the_spawn_tutorial_matches_gloo(torch_folders):
    output, _ = run_python(PROGRAMS / "spawn_tutorial.py", folders=torch_folders)
    ranks = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    assert len(ranks) == 2
    for found in ranks:
        assert found["ddp"]["losses"] == pytest.approx(found["gloo"]["losses"], rel=1e-5)
        assert found["gloo"]["bytes"] == 0
        assert found["ddp"]["bytes"] >= 10 * 165 * 4  # each step's gradients


def test_the_interpreter_exits_cleanly_with_things_left_open(torch_folders, tmp_path):
    output, errors = run_python(PROGRAMS / "untidy_exits.py", tmp_path, folders=torch_folders)
    assert [line.split()[1:] for line in output.splitlines()] == [["0", "0"]] * 4, output + errors
    assert "Traceback" not in errors and "Exception ignored" not in errors
