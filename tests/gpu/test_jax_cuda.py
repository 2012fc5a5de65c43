"""The checks of tests/jax on the CUDA handlers: two ranks on one card, with NCCL and staged.

Only the ranks import JAX, and a job runs several checks, since CUDA and NCCL are slow to start.
"""

import contextlib
import importlib
import os
import signal

import pytest

import libddp

pytestmark = pytest.mark.gpu

ENVIRONMENT = {
    "JAX_PLATFORMS": "cuda,cpu",
    "JAX_DEFAULT_MATMUL_PRECISION": "highest",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "XLA_FLAGS": "--xla_force_host_platform_device_count=2 --xla_gpu_autotune_level=0",
    "NCCL_SOCKET_IFNAME": "lo",
    "LIBDDP_TIMEOUT": 60,
    "LIBDDP_BUCKET_BYTES": 256,
}
CHECKS = {
    "values": [("values", "every_dtype"), ("values", "inputs_stay")],
    "trees": [("values", "trees_of_all_sizes")],
    "order": [
        ("order", "independent_calls"),
        ("order", "equal_and_unused_calls"),
        ("order", "unused_under_grad"),
    ],
    "gradients": [("training", "with_value_and_grad"), ("training", "statistics_and_clipping")],
    "optax": [("training", "with_optax", 3), ("training", "in_a_chain")],
    "scaler": [("training", "scaled_until_stuck"), ("training", "with_flax")],
}


def on_the_card(transport, function, *args):
    # NCCL takes two ranks on one card only if they seem to be on two hosts.
    if transport == "nccl":
        os.environ["NCCL_HOSTID"] = f"rank-{os.environ['RANK']}"
    import jax

    assert jax.default_backend() == "gpu"
    result = function(*args)
    assert libddp.world().device_transport == transport
    return result


@pytest.fixture(params=["nccl", "staged"])
def run_on_card(request, run_ranks):
    def run(function, *args, **options):
        __tracebackhide__ = True
        arguments = 2, on_the_card, request.param, function, *args
        return run_ranks(*arguments, env=ENVIRONMENT, preload=("numpy", "jax"), **options)

    return run


def run_checks(checks):
    for module, function, *args in checks:
        print(function)
        getattr(importlib.import_module(f"test_jax_{module}"), function)(*args)


@pytest.mark.parametrize("group", CHECKS)
def test_as_on_the_cpu(run_on_card, group):
    run_on_card(run_checks, CHECKS[group])


def against_lax(names):
    import test_jax_against_lax as cases

    ours, theirs = cases.with_libddp(names), cases.with_lax(names, 2)
    for name in names:
        cases.compare(ours, theirs, name, libddp.world().rank)


@pytest.mark.parametrize(
    "names",
    [
        ["psum", "pmax", "all_gather tiled"],
        ["all_to_all tiled", "ppermute with gaps"],
        ["broadcast"],
    ],
    ids=lambda names: names[0],
)
def test_values_and_derivatives_match_lax_on_the_cpu(run_on_card, names):
    run_on_card(against_lax, names)


def failures():
    import jax
    import jax.numpy as jnp

    import libddp.jax as lj

    def finish(program):
        # Staged calls fail inside the program, and NCCL's in a later call.
        with contextlib.suppress(jax.errors.JaxRuntimeError, ValueError):
            return program(x), lj.synchronize()
        lj.psum(x, comm=comm)

    rank, x = lj.world().rank, jnp.ones(100_000)
    with lj.world().split(0) as comm:
        assert lj.psum(x, comm=comm)[0] == 2
        with pytest.raises(libddp.MismatchError, match="max"):
            finish(jax.jit(lambda x: [lj.psum, lj.pmax][rank](x, comm=comm)))

    comm, total = lj.world(), jax.jit(lj.psum)
    assert total(x)[0] == 2
    comm.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(libddp.PeerLostError, match=r"[Rr]ank 1"):
        finish(total)
    assert jax.jit(jnp.sum)(x) == 100_000


def test_a_disagreement_and_a_death_are_exceptions(run_on_card):
    run_on_card(failures, killed=[1])
