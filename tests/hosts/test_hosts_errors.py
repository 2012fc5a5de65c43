"""What goes wrong between hosts is named, on every rank that can be told."""

import sys

import pytest
from shared_support import eventually


def test_an_unreachable_address(lan, job):
    address = f"{lan.dead_end}:{lan.port}"
    job.start_rank(lan.hosts[1], 1, 2, LIBDDP_ADDRESS=address, LIBDDP_TIMEOUT=0.5)
    job.assert_all_fail("TimeoutError", "rank 0 never came", f"{address} is unreachable")


def test_an_address_of_another_host_than_rank_0s(cluster, job):
    a = cluster.add_host("a")
    cluster.connect("eth0", {a: ["10.1.0.1/24"]})
    job.start_rank(a, 0, 2, LIBDDP_ADDRESS="10.1.0.2:29400")
    job.assert_all_fail("SystemCallError", "10.1.0.2:29400 does not belong to its host, a")


def test_a_taken_port(lan, new_job):
    server, job = new_job(), new_job()
    source = (
        f"import socket; s = socket.create_server(('{lan.ip}', {lan.port})); print(flush=True)\n"
        "while True: c = s.accept()[0]; c.recv(999); c.send(b'400 Bad Request'); c.close()"
    )
    eventually(server.start(lan.hosts[0], [sys.executable, "-c", source]).output)
    for rank in (0, 1):
        job.start_rank(lan.hosts[rank], rank, 2, LIBDDP_ADDRESS=lan.address)
    job.assert_all_fail("SystemCallError", lan.address, "is taken", "a port of its own")


def start_in_turn(job, lan, ranks_and_sizes):
    """Rank 0 comes last, as it stays only briefly for ranks that come after a failure."""
    for host, (rank, size) in reversed(list(zip(lan.hosts, ranks_and_sizes, strict=False))):
        process = job.start_rank(
            host, rank, size, LIBDDP_ADDRESS=lan.address, LIBDDP_LATE_WARNING=0.05
        )
        if host is not lan.hosts[0]:
            eventually(process.output)


def test_a_duplicate_rank(lan, job):
    start_in_turn(job, lan, [(0, 3), (1, 3), (1, 3)])
    names = [f"on {host.name} " for host in lan.hosts[1:]]
    job.assert_all_fail("MismatchError", "both claim to be rank 1", *names)


def test_a_rank_0_on_each_host(lan, job):
    for host in lan.hosts[:2]:
        job.start_rank(host, 0, 2, LIBDDP_ADDRESS=lan.address, LIBDDP_LATE_WARNING=0.05)
        eventually(job.processes[0].output)
    job.assert_all_fail("MismatchError", "both claim to be rank 0")


def test_a_rank_out_of_range(lan, job):
    job.start_rank(lan.hosts[1], 2, 2, LIBDDP_ADDRESS=lan.address)
    job.assert_all_fail("SettingError", "RANK is 2, which is out of range")


def test_a_disagreeing_size(lan, job):
    start_in_turn(job, lan, [(0, 3), (1, 3), (2, 4)])
    job.assert_all_fail("MismatchError", f"rank 2 ({lan.hosts[2].name}", "size of 4, rank 0 has 3")


def test_ranks_that_never_start_are_listed(lan, job):
    waiting = job.start_rank(
        lan.hosts[1], 2, 5, LIBDDP_ADDRESS=lan.address, LIBDDP_LATE_WARNING=0.1
    )
    eventually(waiting.output)
    job.start_rank(lan.hosts[0], 0, 5, LIBDDP_ADDRESS=lan.address, LIBDDP_TIMEOUT=1.5)
    job.assert_all_fail("TimeoutError", "ranks 1, 3-4 of 5 never came")


def test_without_ucx_on_one_host_every_rank_that_wants_it_says_what_to_install(lan, job):
    job.start_rank(lan.hosts[0], 0, 2, LIBDDP_ADDRESS=lan.address, LIBDDP_TRANSPORT="ucx")
    job.start_rank(lan.hosts[1], 1, 2, LIBDDP_ADDRESS=lan.address, LIBDDP_UCX_LIBRARY="/no/ucp.so")
    job.assert_all_fail("SettingError", "install libucx0", "/no/ucp.so")


@pytest.mark.parametrize(
    "variables", [{"LIBDDP_UCX_LIBRARY": "/no/ucp.so"}, {"LIBDDP_TRANSPORT": "ucx"}], ids=str
)
def test_hosts_work_without_ucx_and_over_it(lan, job, variables):
    for rank, host in enumerate(lan.hosts[:2]):
        job.start_rank(host, rank, 2, LIBDDP_ADDRESS=lan.address, **variables)
    job.assert_ran_on(lan.hosts[:2])
