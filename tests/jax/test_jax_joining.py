"""Ways into a job, and ranks that are not JAX."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from shared_support import free_port

import libddp
import libddp.jax as lj

LAUNCHER = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def alone():
    return lj.world() is libddp.world(), lj.world().size, float(lj.psum(3.0))


def test_with_no_launcher_there_is_one_rank(run_jax):
    assert run_jax(1, alone, env=dict.fromkeys(LAUNCHER)) == [(True, 1, 3.0)]


def through_jax_distributed(address):
    process = 1 - int(os.environ["RANK"])
    for name in LAUNCHER:
        del os.environ[name]
    jax.config.update("jax_cpu_collectives_implementation", None)  # Gloo would leave loopback
    jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)
    found = []
    for _ in range(2):  # the second join meets the first one's keys
        with lj.world() as comm:
            assert comm.rank == jax.process_index() == process
            found.append(jax.jit(lambda x: lj.all_gather(x))(10 + process).tolist())
    jax.distributed.shutdown()
    return found


@pytest.mark.both_jax_releases
def test_ranks_meet_through_jax_distributed(run_jax):
    found = run_jax(2, through_jax_distributed, f"127.0.0.1:{free_port()}")
    assert found == [[[10, 11]] * 2] * 2


def beside_pytorch():
    if libddp.world().rank == 0:
        add = jax.jit(lj.psum)
        found = [add((jnp.arange(5000) % 64).astype(name)) for name in ("float32", "bfloat16")]
        return [np.asarray(array, np.float32) for array in found]
    import torch

    tensors = [torch.full([5000], 64, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)]
    for tensor in tensors:
        libddp.world().allreduce(tensor)
    return [tensor.float().numpy() for tensor in tensors]


def test_a_jax_rank_and_a_pytorch_rank_share_an_allreduce(run_jax):
    np.testing.assert_array_equal(run_jax(2, beside_pytorch), [[np.arange(5000) % 64 + 64] * 2] * 2)
