"""Ranks find each other on networks of every kind, without settings."""

import time

import pytest
from shared_support import eventually
from sites import bytes_sent, listeners, plain_hosts

WAYS = pytest.mark.parametrize("way", ["master", "address", "store"])


def start_ranks(job, hosts, way, master, *options, ranks=None, **variables):
    """One rank for each entry of `hosts`. `master` is what they know rank 0's host as."""
    if way == "master":
        variables |= {"MASTER_ADDR": master, "MASTER_PORT": 29500}
    if way == "address":
        variables["LIBDDP_ADDRESS"] = f"[{master}]:29400" if ":" in master else f"{master}:29400"
    for rank in range(len(hosts)) if ranks is None else ranks:
        job.start_rank(hosts[rank], rank, len(hosts), way, *options, **variables)


@WAYS
@pytest.mark.parametrize(("prefix", "bits"), [("10.1.0.", 24), ("fd00:1::", 64)], ids=["4", "6"])
def test_either_ip_version_with_ranks_dealt_round_robin(cluster, job, way, prefix, bits):
    a, b = plain_hosts(cluster, "ab", prefix, bits)
    start_ranks(job, [a, b, a, b], way, f"{prefix}1")
    job.assert_ran_on([a, b, a, b])
    assert bytes_sent(b, "eth0") > 400_000


@WAYS
def test_a_host_with_only_ipv6_among_hosts_with_both(cluster, job, way):
    a, b, c = hosts = [cluster.add_host(name) for name in "abc"]
    both = {host: [f"10.1.0.{n}/24", f"fd00:1::{n}/64"] for n, host in enumerate([a, b], 1)}
    cluster.connect("eth0", both | {c: ["fd00:1::3/64"]})
    b.add_name("a", "10.1.0.1")
    c.add_name("a", "fd00:1::1")
    start_ranks(job, hosts, way, "a")
    job.assert_ran_on(hosts)


@WAYS
def test_interfaces_that_lead_nowhere(cluster, job, way):
    a, b, c = hosts = [cluster.add_host(name) for name in "abc"]
    for n, host in enumerate(hosts, 1):
        # As with docker0: every host has the same address, on a network of its own.
        cluster.connect(f"docker{n}", {host: ["172.17.0.1/16"]})
    cluster.connect("dead", {host: [f"10.2.0.{n}/24"] for n, host in enumerate(hosts, 1)})
    a.cut("dead")
    cluster.connect("pair", {a: ["10.3.0.1/24"], b: ["10.3.0.2/24"]})
    cluster.connect("eth0", {host: [f"10.1.0.{n}/24"] for n, host in enumerate(hosts, 1)})
    for host in (b, c):
        for address in ("172.17.0.1", "10.2.0.1", "10.3.0.1", "10.1.0.1"):
            host.add_name("a", address)
    start_ranks(job, hosts, way, "a")
    job.assert_ran_on(hosts)


@WAYS
def test_host_names_that_resolve_to_loopback(cluster, job, way):
    a, b = plain_hosts(cluster, "ab")
    a.add_name("a", "127.0.1.1")
    b.add_name("b", "127.0.1.1")
    b.add_name("a", "10.1.0.1")
    start_ranks(job, [a, a, b], way, "a")
    job.assert_ran_on([a, a, b])


@WAYS
def test_hosts_on_both_sides_of_a_router(cluster, job, way):
    a, b, router = (cluster.add_host(name) for name in ("a", "b", "router"))
    for n, host in enumerate([a, b], 1):
        cluster.connect(f"eth{n}", {host: [f"10.{n}.0.1/24"], router: [f"10.{n}.0.9/24"]})
        host.run(f"ip route add default via 10.{n}.0.9")
    router.run("echo 1 >/proc/sys/net/ipv4/ip_forward")
    start_ranks(job, [a, b], way, "10.1.0.1")
    job.assert_ran_on([a, b])


@pytest.mark.parametrize("way", ["master", "address"])
def test_a_name_that_resolves_late(cluster, job, way):
    hosts = plain_hosts(cluster, "ab")
    start_ranks(job, hosts, way, "head", LIBDDP_LATE_WARNING=0.3)
    eventually(lambda: 'the name "head" to resolve' in job.processes[1].output())
    hosts[1].add_name("head", "10.1.0.1")
    job.assert_ran_on(hosts)


@WAYS
@pytest.mark.parametrize("last", [0, 2], ids=["rank_0_last", "rank_0_first"])
def test_any_start_order_with_one_warning_that_names_the_late_rank(cluster, job, way, last):
    a, b = plain_hosts(cluster, "ab")
    for rank in {0, 1, 2} - {last}:
        start_ranks(job, [a, b, b], way, "10.1.0.1", ranks=[rank], LIBDDP_LATE_WARNING=0.6)
    eventually(lambda: all("still waiting" in process.output() for process in job.processes))
    time.sleep(0.2)
    start_ranks(job, [a, b, b], way, "10.1.0.1", ranks=[last])
    job.assert_ran_on([a, b, b])
    for process in job.processes[:2]:
        # On a loaded machine, a collective may add a warning of its own.
        assert process.output().count("still waiting") == 1
        assert "still waiting for rank" in process.output().splitlines()[0]


def test_a_link_that_comes_up_late(cluster, job):
    hosts = plain_hosts(cluster, "ab")
    hosts[1].cut("eth0")
    start_ranks(job, hosts, "address", "10.1.0.1", LIBDDP_LATE_WARNING=0.3)
    eventually(lambda: all("still waiting" in process.output() for process in job.processes))
    hosts[1].mend("eth0")
    job.assert_ran_on(hosts)


def test_two_ranks_that_cannot_reach_each_other_at_first_try_again(cluster, job):
    hosts = plain_hosts(cluster, "abcd")
    blocks = [(hosts[1], "10.1.0.4"), (hosts[3], "10.1.0.2")]
    for host, other in blocks:
        host.run(f"ip route add unreachable {other}")
    start_ranks(job, hosts, "address", "10.1.0.1", LIBDDP_LATE_WARNING=0.3)
    eventually(lambda: job.reports() or any("#" in each.output() for each in job.processes))
    for host, other in blocks:
        host.run(f"ip route del unreachable {other}")
    job.assert_ran_on(hosts)


def test_two_jobs_on_the_same_hosts_with_the_same_master_port(cluster, new_job):
    hosts = plain_hosts(cluster, "ab")
    jobs = [new_job(), new_job()]
    # Two ports for both jobs to choose from, so that each rank meets the other job's rank 0.
    for ranks in ([0], [1]):
        for each in jobs if ranks == [0] else reversed(jobs):
            start_ranks(each, hosts, "master", "10.1.0.1", ranks=ranks, LIBDDP_PORTS="40000-40007")
        eventually(lambda: len(listeners(hosts[0])) >= 2 or jobs[0].reports())
    for each in jobs:
        each.assert_ran_on(hosts)


@WAYS
def test_the_named_interface_carries_the_data(cluster, job, way):
    hosts = plain_hosts(cluster, "ab")
    cluster.connect("fast", {host: [f"10.2.0.{n}/24"] for n, host in enumerate(hosts, 1)})
    start_ranks(job, hosts, way, "10.1.0.1", LIBDDP_INTERFACE="fast")
    job.assert_ran_on(hosts)
    for host in hosts:
        assert bytes_sent(host, "eth0") < 50_000 < 400_000 < bytes_sent(host, "fast")


def test_an_unknown_interface_is_named_on_every_rank(cluster, job):
    a, b = plain_hosts(cluster, "ab")
    start_ranks(job, [a, b], "address", "10.1.0.1", ranks=[0])
    start_ranks(job, [a, b], "address", "10.1.0.1", ranks=[1], LIBDDP_INTERFACE="ib0")
    job.assert_all_fail("SettingError", 'LIBDDP_INTERFACE is "ib0"', "eth0")


@pytest.mark.parametrize("way", ["master", "store"])
def test_a_firewall_that_opens_only_a_range_of_ports(cluster, job, way):
    a, b = plain_hosts(cluster, "ab")
    for host in (a, b):
        host.run(
            "ip rule add priority 1 dport 40000-40009 table main\n"
            "ip rule add priority 2 sport 40000-40009 table main\n"
            "ip rule add priority 3 ipproto tcp blackhole"
        )
    layout = [a, a, b, b]
    start_ranks(job, layout, way, "10.1.0.1", "hold", LIBDDP_PORTS="40000-40009")
    eventually(lambda: len(job.reports()) == 4)
    ports = [port for host in (a, b) for _, port in listeners(host)]
    job.release()
    job.assert_ran_on(layout)
    assert len(ports) >= 4 and all(40000 <= port <= 40009 for port in ports)


def test_more_hosts_than_rank_0_tells_by_itself(cluster, job):
    hosts = plain_hosts(cluster, "abcdefghijk")
    start_ranks(job, hosts, "address", "10.1.0.1")
    job.assert_ran_on(hosts)
