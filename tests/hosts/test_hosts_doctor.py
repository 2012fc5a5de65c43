"""`ddp doctor` on networks with one known fault each."""

import re

import pytest


def start_doctor(job, host, node, address="10.1.0.1:29400", timeout=30, **variables):
    options = ["--nnodes=3", f"--node-rank={node}", f"--address={address}", f"--timeout={timeout}"]
    return job.start(host, [job.ddp, "doctor", *options], **variables)


def examine(job, hosts, code, **options):
    for node, host in enumerate(hosts):
        start_doctor(job, host, node, **options)
    assert job.codes() == [code] * 3
    return [process.output() for process in job.processes]


def problem_pairs(output):
    return re.findall(r"^PROBLEM: hosts (\d) .* and (\d) \(", output, re.MULTILINE)


def test_a_healthy_job_under_its_launcher(lan, job):
    layout = list(zip(lan.hosts, [2, 1, 2], strict=True))
    first, *others = job.start_nodes(layout, lan.address, job.ddp, "doctor")
    assert job.codes() == [0, 0, 0]
    assert f"host 2 ({lan.hosts[2].name}): 2 ranks, first rank 3" in first.output()
    pairs = re.findall(r"hosts (\d) and (\d): round trip \d+ us, [\d.]+ MB/s", first.output())
    assert pairs == [("0", "1"), ("0", "2"), ("1", "2")]
    assert first.output().endswith("No problems found.\n")
    assert [other.output() for other in others] == ["", ""]


def test_alone_it_says_how_to_test_a_job(lan, job):
    alone = job.start(lan.hosts[0], [job.ddp, "doctor"])
    assert job.codes() == [0] and "start `ddp doctor` with its launcher" in alone.output()


@pytest.mark.parametrize("fault", ["drops", "refuses"])
def test_two_hosts_that_reach_only_rank_0(hosts, job, fault):
    for host, other in ((hosts[1], "10.1.0.3"), (hosts[2], "10.1.0.2")):
        drop = f"ip neighbour add {other} lladdr 02:00:00:00:00:99 dev eth0"
        host.run(drop if fault == "drops" else f"ip route add unreachable {other}")
    report, *others = examine(job, hosts, 1, timeout=2)
    assert problem_pairs(report) == [("1", "2")]
    assert "hosts 1 (b) and 2 (c) joined, but cannot exchange data" in report
    assert "hosts 0 and 2: round trip" in report and report.endswith("1 problem found.\n")
    assert others == ["", ""]


def test_a_firewall_that_lets_only_the_join_through(hosts, job):
    hosts[2].run(
        "ip rule add priority 1 dport 29400 table main\n"
        "ip rule add priority 2 ipproto tcp blackhole"
    )
    report, _, blocked = examine(job, hosts, 1, timeout=2)
    assert problem_pairs(report) == problem_pairs(blocked) == [("0", "2"), ("1", "2")]
    assert "LIBDDP_PORTS" in report and "host 2 (c) cannot report to rank 0" in blocked


def test_a_switch_with_a_smaller_mtu(cluster, hosts, job):
    for host in hosts:
        host.run("ip link set dev eth0 mtu 9000 gso_max_segs 1")
        if host.name != "c":
            cluster.switch.run(f"ip link set dev {host.name}-eth0 mtu 9000")
    report, *_ = examine(job, hosts, 1, timeout=2)
    assert problem_pairs(report) == [("0", "2"), ("1", "2")]
    assert report.count("the same MTU") == 2


def test_a_slow_link_is_noted(hosts, job):
    hosts[2].limit("eth0", 20)
    report, *_ = examine(job, hosts, 0)
    assert re.search(r"note: hosts \d .* and 2 \(c\) are \d+ times slower", report)


@pytest.mark.parametrize(
    ("host", "advice"),
    [
        ("10.1.0.1", "the host answers, and nothing listens"),
        ("10.9.0.1", "this host has no route there"),
        ("head", "head does not resolve here"),
        ("a", "a means loopback here (127.0.1.1)"),
    ],
)
def test_a_join_that_fails_is_explained(hosts, job, host, advice):
    hosts[1].add_name("a", "127.0.1.1")
    doctor = start_doctor(job, hosts[1], 1, f"{host}:29400", timeout=0.2)
    assert job.codes() == [1]
    assert "PROBLEM on b: cannot join" in doctor.output()
    assert "interface eth0: 10.1.0.2" in doctor.output() and advice in doctor.output()


def test_rank_0_names_the_hosts_that_never_come(lan, job):
    doctor = start_doctor(job, lan.hosts[0], 0, lan.address, timeout=0.2)
    assert job.codes() == [1]
    assert "ranks 1-2 of 3 never came" in doctor.output() and "within reach" in doctor.output()


@pytest.mark.slow
def test_a_join_whose_packets_vanish_is_explained(hosts, job):
    hosts[1].run("ip neighbour add 10.1.0.1 lladdr 02:00:00:00:00:99 dev eth0")
    doctor = start_doctor(job, hosts[1], 1, timeout=0.2)
    assert job.codes() == [1] and "A firewall drops the packets" in doctor.output()
