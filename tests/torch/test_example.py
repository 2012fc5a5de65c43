"""examples/digits.py, run as a user would."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "digits.py"


def train(*launcher, options=()):
    finished = subprocess.run(
        [*launcher, sys.executable, EXAMPLE, "--epochs", "5", *options],
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=140,
        start_new_session=True,
    )
    assert finished.returncode == 0, finished.stderr
    assert "5/5" in finished.stderr
    [accuracy] = re.findall(r"test accuracy: ([\d.]+)%", finished.stdout)
    return float(accuracy)


@pytest.fixture(scope="module")
def alone():
    return train()


@pytest.mark.slow
def test_two_ranks_learn_what_one_does(ddp_command, alone):
    together = train(ddp_command, "run", "-n", "2")
    assert alone > 95
    assert together == pytest.approx(alone, abs=0.6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", ["--precision bf16", "--precision fp16", "--compression bf16", "--compression fp16"]
)
def test_16_bits_end_within_a_point_of_float32(ddp_command, alone, options):
    hosts = ["env", "LIBDDP_HOST_RANKS=1"] if "compression" in options else []
    accuracy = train(*hosts, ddp_command, "run", "-n", "2", options=options.split())
    assert accuracy == pytest.approx(alone, abs=1)
