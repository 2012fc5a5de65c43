"""A local Ray that talks to nothing but loopback."""

import contextlib
import os
import secrets
import tempfile
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise Ray finds its own address by connecting a socket to a public one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    # The tests decide which actors die, and a loaded machine must not.
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_health_check_failure_threshold": "60",
    "RAY_agent_register_timeout_ms": "200000",
    "RAY_worker_register_timeout_seconds": "200",
    "RAY_worker_niceness": "0",
    # Each idle process costs a second to start.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "JAX_PLATFORMS": "cpu",
    "OMP_NUM_THREADS": "1",
}


def start(ray, **options):
    """Ray gives its node a fixed time to come up, which a loaded machine can miss."""
    for _ in range(2):
        try:
            return ray.init("local", **options)
        except Exception as error:
            if "timed out during startup" not in str(error):
                raise
            ray.shutdown()
    return ray.init("local", **options)


@contextlib.contextmanager
def quiet_ray(**options):
    """Connects this process. Yields the environment in which another program finds this Ray."""
    # Not pytest's folder, in which the paths of Ray's sockets would be too long.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        # Without this file in its home, Ray asks each cloud's metadata service which one it is in,
        # even with usage statistics and the dashboard off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        path = [str(TESTS / "launchers"), *filter(None, [os.environ.get("PYTHONPATH")])]
        with pytest.MonkeyPatch.context() as patch:
            for name, text in ENVIRONMENT.items():
                patch.setenv(name, text)
            import ray

            # Ray reads the variable on import, which may have happened while tests were collected.
            patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
            with pytest.MonkeyPatch.context() as for_ray:
                for_ray.setenv("HOME", folder)
                for_ray.setenv("PYTHONPATH", os.pathsep.join(path))
                context = start(
                    ray,
                    include_dashboard=False,
                    object_store_memory=200 << 20,
                    _temp_dir=folder,
                    **options,
                )
            try:
                assert ray.util.get_node_ip_address() == "127.0.0.1"
                yield {**os.environ, "RAY_ADDRESS": context.address_info["gcs_address"]}
            finally:
                ray.shutdown()
