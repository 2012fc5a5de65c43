"""Finding the real NCCL, which needs no GPU."""

import importlib.metadata
import json
import os
import subprocess
import sys

import pytest

PROGRAM = """
import ctypes, json, sys
for path in sys.argv[1:]:
    ctypes.CDLL(path)
import libddp
info = libddp.device_info()
print(json.dumps([info.transport_version, info.transport, "torch" in sys.modules]))
"""


def find(*held, **variables):
    inherited = {name: value for name, value in os.environ.items() if "LIBDDP_" not in name}
    output = subprocess.check_output(
        [sys.executable, "-c", PROGRAM, *held], env={**inherited, **variables}, timeout=120
    )
    return json.loads(output)


@pytest.fixture(scope="module")
def wheel():
    """NVIDIA's, which PyTorch depends on: its library and its version."""
    [package] = [
        each for each in importlib.metadata.distributions() if each.name.startswith("nvidia-nccl")
    ]
    major, minor, patch = map(int, package.version.split(".")[:3])
    return package.locate_file("nvidia/nccl/lib/libnccl.so.2"), major * 10000 + minor * 100 + patch


def test_pips_copy_is_found_without_torch(wheel):
    version, text, has_torch = find()
    assert version == wheel[1] and "nvidia/nccl/lib" in text and not has_torch


def test_the_processes_copy_wins_over_pips(wheel, tmp_path):
    link = tmp_path / "libnccl.so.2"
    link.symlink_to(wheel[0])
    version, text, _ = find(link)
    assert version == wheel[1] and str(link) in text


@pytest.mark.parametrize(
    ("path", "cause"), [("/nowhere/libnccl.so.2", "was not found"), ("libm.so.6", "lacks nccl")]
)
def test_a_wrong_setting_is_explained(path, cause):
    version, text, _ = find(LIBDDP_NCCL_LIBRARY=path)
    assert version == 0 and cause in text and "LIBDDP_NCCL_LIBRARY" in text
