"""The CUDA handlers against the test doubles of the driver and NCCL."""

import os

import cuda_bridge
import jax
import numpy as np
import optax
import pytest
import test_jax_against_lax as against_lax
import test_jax_failures as failures
import test_jax_training as training
import test_jax_values as values
from source_tree import ROOT, output_of

import libddp
import libddp.jax as lj
from libddp.jax.optax import distributed, sgd

BUILD = ROOT / "build" / "release"
DRIVER, NCCL = BUILD / "lib" / "libcuda_double.so", BUILD / "tests" / "nccl_double" / "libnccl.so.2"


def sharded():
    params = {"w": np.arange(50, dtype=np.float32)}
    optimizer = distributed(optax.sgd(0.5, 0.5), strategy="sharded", clip=30.0, clip_by="value")
    own = {"w": params["w"] * 2 * lj.world().rank}
    updates, _ = jax.jit(optimizer.update)(own, optimizer.init(params))
    assert (updates["w"] == -0.5 * np.minimum(params["w"], 30)).all()
    with pytest.raises(libddp.UnsupportedError, match="only on the CPU"):
        distributed(sgd(0.5), strategy="sharded").init(params)


def on_the_double(transport):
    owner = os.environ["RANK"] if transport == "nccl" else "all"
    os.environ["CUDA_DOUBLE_DEVICES"] = f"unused,of {owner}"
    cuda_bridge.install()
    training.with_value_and_grad()
    training.scaled_until_stuck()
    sharded()
    if transport == "nccl":
        values.every_dtype()
        training.statistics_and_clipping()
        names = ["ppermute with gaps", "all_to_all tiled", "psum_scatter tiled"]
        ours, theirs = against_lax.with_libddp(names), against_lax.with_lax(names, 2)
        for name in names:
            against_lax.compare(ours, theirs, name, lj.world().rank)
    lj.barrier()
    assert lj.world().device_transport == transport
    failures.fail_on_a_device()


@pytest.mark.parametrize("transport", ["nccl", "staged"])
def test_the_cuda_handlers_pass_the_checks_of_the_cpus(run_jax, tmp_path, transport):
    assert NCCL.exists(), f"{NCCL} is missing. Run `scripts/test jax`."
    driver = tmp_path / "driver.so"
    flags = "-shared", "-fPIC", f"-Wl,-rpath,{DRIVER.parent}", "-o", driver
    output_of("cc", *flags, "-xc", "-", "-xnone", DRIVER, source=cuda_bridge.DRIVER_SOURCE)
    env = {"LIBDDP_CUDA_LIBRARY": driver, "LIBDDP_NCCL_LIBRARY": NCCL}
    env |= {"NCCL_DOUBLE_FOLDER": tmp_path, **training.SMALL_BUCKETS}
    run_jax(2, on_the_double, transport, env=env, devices=2, killed=[1])


def lowered_for_cuda():
    program = jax.jit(lj.value_and_grad(lambda x: lj.psum(x) ** 2)).trace(1.0)
    return program.lower(lowering_platforms=("cuda",)).as_text()


def test_a_program_lowers_for_cuda(run_jax):
    [text] = run_jax(1, lowered_for_cuda)
    assert "@libddp_collective" in text and "@libddp_average" in text
