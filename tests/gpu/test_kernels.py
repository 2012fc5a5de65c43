"""The kernels on a real GPU: against the CPU's, and on the memory that torch really hands out."""

import math
import os
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu

BUILD = Path(__file__).parents[2] / "build" / "gpu-check"
SMALL_CASES = ["lists", "blame", "alignment", "operands", "clips", "moves", "totals", "compression"]


def passes_check(*cases, under=(), env=None):
    program = BUILD / "bin" / "passes_check"
    assert program.exists(), f"{program} is missing. Run `scripts/gpu-check build` first."
    command = [*under, program, *cases]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}))
    assert done.returncode == 0, (done.stdout + done.stderr)[-3000:]
    return done.stdout


@pytest.mark.parametrize("cases", [SMALL_CASES, ["roundings", "large"]], ids=["small", "large"])
def test_elements_have_the_cpus_bits_and_sums_those_of_the_host_build(cases):
    digests = passes_check(*cases)
    assert [line.split()[0] for line in digests.splitlines()] == cases
    double = {"LIBDDP_CUDA_LIBRARY": str(BUILD / "lib" / "libcuda_double.so")}
    assert digests == passes_check(*cases, env=double)


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "initcheck"])
def test_compute_sanitizer_finds_nothing(tool):
    sanitizer = shutil.which("compute-sanitizer")
    if not sanitizer:
        pytest.skip("compute-sanitizer is not on PATH")
    output = passes_check(*SMALL_CASES, under=[sanitizer, "--tool", tool, "--error-exitcode", "1"])
    assert "SUMMARY: 0 " in output


def scale_on_a_side_stream():
    import torch

    import libddp

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        # Larger than a mapping of an expandable segment, and at every alignment.
        whole = torch.randn(30_000_011, device="cuda")
        tensors = [*whole.split(7_000_001), torch.randn(1001, device="cuda").bfloat16()[1:]]
        expected = [each * 0.375 for each in tensors]
        found = libddp.scale_tensors(tensors, 0.375, stream=stream.cuda_stream)
        assert all(map(torch.equal, tensors, expected))
        squares = sum(float(each.double().square().sum()) for each in expected)
    assert math.isclose(found.sum_of_squares, squares, rel_tol=1e-12)


@pytest.mark.parametrize(
    "allocator", ["backend:native", "expandable_segments:True", "backend:cudaMallocAsync"]
)
def test_each_of_torchs_allocators_gives_device_memory(run_ranks, allocator):
    # With nothing preloaded, since torch reads the variable as it is imported.
    run_ranks(1, scale_on_a_side_stream, env={"PYTORCH_CUDA_ALLOC_CONF": allocator}, preload=())


def scale_beyond_32_bits():
    import torch

    import libddp

    values = torch.ones(2**32 + 5, dtype=torch.float16, device="cuda")
    values[-1] = 3
    found = libddp.scale_tensors([values], 2.0)
    assert (found.sum_of_squares, found.max_abs) == (4 * (2**32 + 4) + 36, 6)
    assert (values[0], values[2**32], values[-1]) == (2, 2, 6)


def test_a_tensor_of_over_four_billion_elements(run_ranks):
    run_ranks(1, scale_beyond_32_bits)
