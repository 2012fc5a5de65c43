import os
from types import SimpleNamespace

import namespaces
import pytest
from shared_support import free_port

pytest.register_assert_rewrite("sites")
from sites import Job, PretendedHost, obstacle, plain_hosts  # noqa: E402


@pytest.fixture
def cluster():
    """An empty cluster, for tests of what only a real network shows."""
    if obstacle():
        pytest.skip(f"there are no network namespaces: {obstacle()}")
    with namespaces.Cluster() as made:
        yield made


@pytest.fixture
def hosts(cluster):
    return plain_hosts(cluster, "abc")


@pytest.fixture
def lan():
    """Three hosts on one network, or on loopback where namespaces are not allowed.

    `ip` and `address` are the first host's. `dead_end` is an address at which nothing answers.
    """
    port = free_port()
    if obstacle():
        hosts, ip = [PretendedHost() for _ in range(3)], "127.0.0.1"
        yield SimpleNamespace(hosts=hosts, ip=ip, port=port, address=f"{ip}:{port}", dead_end=ip)
        return
    with namespaces.Cluster() as made:
        hosts, ip, dead_end = plain_hosts(made, "abc"), "10.1.0.1", "10.1.0.99"
        yield SimpleNamespace(
            hosts=hosts, ip=ip, port=port, address=f"{ip}:{port}", dead_end=dead_end
        )


@pytest.fixture
def new_job(request, tmp_path_factory):
    ddp = os.environ.get("DDP_TEST_COMMAND") or request.getfixturevalue("ddp_command")
    jobs = []

    def make():
        jobs.append(Job(ddp, tmp_path_factory.mktemp("job")))
        return jobs[-1]

    yield make
    for each in jobs:
        each.stop()


@pytest.fixture
def job(new_job):
    return new_job()
