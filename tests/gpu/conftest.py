"""Tests marked `gpu` need a CUDA device, and are skipped without one.

With DDP_TEST_NEEDS_GPU=1, as scripts/gpu-check sets it, they fail instead.
"""

import functools
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

# In a process of its own, since one that has started the driver cannot fork ranks. It asks the
# driver and not libddp, so that a fault in libddp's loader cannot pass for a missing GPU.
PROBE = """
import ctypes, sys
try:
    driver = ctypes.CDLL("libcuda.so.1")
except OSError:
    sys.exit("there is no CUDA driver")
count = ctypes.c_int()
if result := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
    sys.exit(f"the CUDA driver finds none (error {result})")
print(count.value)
"""


@functools.cache
def find_gpus():
    """Their number, and why there are none."""
    probe = subprocess.run([sys.executable, "-c", PROBE], capture_output=True, text=True)
    return int(probe.stdout or 0), probe.stderr.strip() or "the CUDA driver finds none"


def pytest_runtest_setup(item):
    if not item.get_closest_marker("gpu"):
        return
    count, reason = find_gpus()
    if count == 0:
        stop = pytest.fail if os.environ.get("DDP_TEST_NEEDS_GPU") == "1" else pytest.skip
        stop(f"needs a GPU, but {reason}")


@pytest.fixture(scope="session")
def gpu_count():
    return find_gpus()[0]


@pytest.fixture(scope="session")
def ddp_command():
    """The package's own, since scripts/gpu-check installs no console script."""
    return str(Path(importlib.util.find_spec("libddp").origin).parent / "bin" / "ddp")
