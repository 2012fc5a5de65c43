"""What averaging adds to the memory of value_and_grad: XLA's buffers, and libddp's shared ones."""

import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import libddp.jax

LAYERS, WIDTH, BATCH = 24, 1024, 16


def loss(params: list[jax.Array], x: jax.Array) -> jax.Array:
    for weights in params:
        x = jnp.tanh(x @ weights)
    return jnp.square(x).mean()


def shared_bytes() -> int:
    """Pages that both ranks map count half for each."""
    found = re.search(r"Pss_Shmem:\s*(\d+) kB", Path("/proc/self/smaps_rollup").read_text())
    assert found
    return int(found[1]) * 1024


def xla_bytes(program: Any) -> int:
    plan = program.memory_analysis()
    return int(plan.temp_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes)


def main() -> None:
    comm = libddp.jax.world()
    arguments = [jnp.eye(WIDTH) for _ in range(LAYERS)], jnp.ones((BATCH, WIDTH))
    plain, averaged = (
        jax.jit(way(loss)).lower(*arguments).compile()
        for way in (jax.value_and_grad, libddp.jax.value_and_grad)
    )
    comm.barrier()
    before = shared_bytes()
    comm.barrier()
    for _ in range(3):
        found = averaged(*arguments)
    np.testing.assert_allclose(found[1][0], plain(*arguments)[1][0], rtol=1e-5)
    comm.barrier()
    shared = np.array([shared_bytes() - before], np.float64)
    comm.allreduce(shared, "avg")
    if comm.rank == 0:
        print("gradients", LAYERS * WIDTH * WIDTH * 4)
        print("xla", xla_bytes(averaged) - xla_bytes(plain))
        print("shared", shared[0])


if __name__ == "__main__":
    main()
