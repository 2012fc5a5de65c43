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
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_mixed_precision_with_compression_ends_within_a_point(ddp_command, alone, dtype):
    launcher = ["env", "LIBDDP_HOST_RANKS=1", ddp_command, "run", "-n", "2"]
    accuracy = train(*launcher, options=["--precision", dtype, "--compression", dtype])
    assert accuracy == pytest.approx(alone, abs=1)
