"""A failure is an exception with libddp's message, and the process goes on."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_support import place
from shared_support import free_port

import libddp
import libddp.jax as lj


def busy(x):
    """Costly enough that XLA runs the program on a thread of its own."""
    return x + 0 * jnp.tanh(jnp.full((200, 200), x.sum()) @ jnp.eye(200))[0, 0]


def disagreements():
    rank, _ = place()
    x = jnp.ones(4)
    cases = {
        "5 float32 values": lambda comm: lj.psum(jnp.ones(4 + rank), comm=comm),
        "bfloat16": lambda comm: lj.psum(x.astype(["float32", "bfloat16"][rank]), comm=comm),
        "max": lambda comm: [lj.psum, lj.pmax][rank](x, comm=comm),
        "pairs": lambda comm: lj.ppermute(x, [(0, 1), (1, 0)][: rank + 1], comm=comm),
        "sizes and dtypes": lambda comm: lj.psum([x, jnp.ones(5)][:: 1 - 2 * rank], comm=comm),
        "group": lambda comm: lj.broadcast([x, jnp.ones(5)][:: 1 - 2 * rank], comm=comm),
        "layer.bias": lambda comm: lj.average_gradients(
            {"layer": {"bias": jnp.ones(4 + rank)}}, comm=comm
        ),
        "paths and shapes": lambda comm: lj.broadcast_parameters(
            jnp.ones((2, 3) if rank else (3, 2)), comm=comm
        ),
    }
    total = jax.jit(lambda x: lj.psum(busy(x)))
    for message, call in cases.items():
        raises = pytest.raises(jax.errors.JaxRuntimeError, match=f"libddp: .*{message}")
        with lj.world().split(0) as comm, raises:
            jax.block_until_ready(jax.jit(lambda call=call, comm=comm: call(comm))())
        np.testing.assert_array_equal(total(x), 2)

    with lj.world().split(0) as comm:
        with pytest.raises(libddp.MismatchError, match="max"):
            cases["max"](comm)
        np.testing.assert_array_equal(total(x), 2)

    with lj.world().split(0) as comm:
        jax.jit(lambda x: [lj.psum, lj.pmax][rank](busy(x), comm=comm))(x)
        with pytest.raises(libddp.MismatchError, match="max"):
            lj.synchronize()
        lj.synchronize()
        jax.effects_barrier()
        np.testing.assert_array_equal(total(x), 2)


@pytest.mark.both_jax_releases
def test_a_disagreement_raises_on_all_ranks_and_spares_other_communicators(run_jax):
    run_jax(2, disagreements)


def bad_weight():
    rank, _ = place()
    step = jax.jit(lambda w: lj.average_gradients(jnp.ones(3), weight=w))
    with pytest.raises(jax.errors.JaxRuntimeError, match="weight is -1"):
        jax.block_until_ready(step(-1.0 if rank else 1.0))


def test_one_ranks_bad_weight_reaches_the_other(run_jax):
    run_jax(2, bad_weight)


def a_rank_dies(kind):
    rank, _ = place()
    reduce = {"psum": lj.pmean, "buckets": lambda x: lj.average_gradients(x)[0]}[kind]
    step = jax.jit(lambda x: reduce(busy(x)))
    x = jnp.full(1000, float(rank))
    assert step(x)[0] == 1
    lj.barrier()
    if rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"libddp: .*[Rr]ank 2.*PEER_LOST"):
        step(x).block_until_ready()
    assert jax.jit(jnp.sum)(x) == 1000 * rank

    lj.world().shrink()
    jax.effects_barrier()
    jax.clear_caches()
    return float(step(x)[0])


@pytest.mark.parametrize("kind", ["psum", "buckets"])
def test_the_survivors_of_a_dead_rank_go_on(run_jax, kind):
    assert run_jax(3, a_rank_dies, kind, killed=[2]) == [0.5, 0.5, None]


def fail_on_a_device():
    """For the tests of the CUDA handlers."""
    rank, x = lj.world().rank, jnp.ones(100_000)

    def finish(program, comm):
        # A staged call fails inside the program, and NCCL's in a later call.
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            return program(x), lj.synchronize()
        lj.psum(x, comm=comm)

    with lj.world().split(0) as comm:
        assert lj.psum(x, comm=comm)[0] == 2
        with pytest.raises(libddp.MismatchError, match="max"):
            finish(jax.jit(lambda x: [lj.psum, lj.pmax][rank](x, comm=comm)), comm)

    total = jax.jit(lj.psum)
    assert total(x)[0] == 2
    lj.synchronize()
    lj.world().barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(libddp.PeerLostError, match=r"[Rr]ank 1"):
        finish(total, lj.world())
    assert jax.jit(jnp.sum)(x) == 100_000


def nobody_comes():
    lj.world().barrier()  # the timeout also covers the join
    comm = libddp.Communicator(timeout=0.5)
    if lj.world().rank == 0:
        with pytest.raises(libddp.TimeoutError, match=r"[Rr]ank 1"):
            lj.psum(1.0, comm=comm)
    lj.barrier()


def test_a_rank_that_never_calls_is_a_timeout(run_jax):
    run_jax(2, nobody_comes)


def closed_under_a_program():
    comm = lj.world().split(0)
    program = jax.jit(lambda x: lj.psum(busy(x), comm=comm))
    assert program(jnp.ones(1)) == 2

    def close_once_it_waits():
        while not comm.counters().running:
            time.sleep(0.01)
        comm.close()

    if lj.world().rank == 0:
        closer = threading.Thread(target=close_once_it_waits)
        closer.start()
        with pytest.raises(jax.errors.JaxRuntimeError, match="closed while JAX was using it"):
            program(jnp.ones(1)).block_until_ready()
        closer.join()
        with pytest.raises(libddp.AbortedError):
            lj.synchronize()
        with pytest.raises(jax.errors.JaxRuntimeError, match="traced with is closed"):
            program(jnp.ones(1)).block_until_ready()
        with pytest.raises(libddp.StateError):
            lj.synchronize()
    lj.barrier()


def test_closing_a_communicator_ends_its_programs(run_jax):
    run_jax(2, closed_under_a_program)


LEAVES_WORK_BEHIND = """
import sys, jax, jax.numpy as jnp, libddp.jax as lj
def slow(m):
    return lj.psum(jax.lax.fori_loop(0, 300, lambda _, m: jnp.tanh(m @ m), m))
program, matrix = jax.jit(slow), jnp.eye(128)
if lj.world().rank == 0:
    program(matrix)
    if sys.argv[1] == "raises":
        raise KeyError("the end")
elif sys.argv[1] == "returns":
    print(program(matrix).block_until_ready().shape)
else:
    sys.stdin.read()
"""


@pytest.mark.parametrize("ending", ["returns", "raises"])
def test_exit_finishes_dispatched_work_unless_the_program_raised(ending):
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    job |= {"LOCAL_WORLD_SIZE": "2", "JAX_PLATFORMS": "cpu"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    first, second = (
        subprocess.Popen(
            [sys.executable, "-P", "-c", LEAVES_WORK_BEHIND, ending],
            env=os.environ | job | {"RANK": rank, "LOCAL_RANK": rank},
            text=True,
            **pipes,
        )
        for rank in "01"
    )
    try:
        _, errors = first.communicate(timeout=60)
        output, _ = second.communicate(timeout=60)
    finally:
        first.kill()
        second.kill()
    if ending == "returns":
        assert (first.returncode, errors, output) == (0, "", "(128, 128)\n")
    else:
        assert first.returncode == 1
        assert "KeyError: 'the end'" in errors and "JaxRuntimeError" not in errors
