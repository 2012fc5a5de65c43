import pytest
from jax_support import PRELOAD, XLA_FLAGS


@pytest.fixture(scope="session")
def run_jax(run_ranks):
    """As run_ranks, on the CPU, from one server that has imported JAX."""

    def run(size, function, *args, env=(), devices=1, **options):
        __tracebackhide__ = True
        variables = {
            "JAX_PLATFORMS": "cpu",
            "LIBDDP_TIMEOUT": 60,
            "XLA_FLAGS": f"{XLA_FLAGS} --xla_force_host_platform_device_count={devices}",
        }
        return run_ranks(
            size, function, *args, env=variables | dict(env), preload=PRELOAD, **options
        )

    return run
