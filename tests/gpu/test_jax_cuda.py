"""The checks of tests/jax on the CUDA handlers: two ranks on one card, with NCCL and staged.

Only the ranks import JAX, and a job runs several checks, since CUDA and NCCL are slow to start.
"""

import importlib
import os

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


def test_a_disagreement_and_a_death_are_exceptions(run_on_card):
    run_on_card(run_checks, [("failures", "fail_on_a_device")], killed=[1])
