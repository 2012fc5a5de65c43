"""`ddp run` and torchrun across hosts."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from shared_support import eventually
from sites import plain_hosts

import libddp


def hosts_of(layout):
    return [host for host, ranks in layout for _ in range(ranks)]


def shell(source):
    return ["sh", "-c", source]


def test_unequal_nodes_get_torchruns_variables(lan, job):
    layout = list(zip(lan.hosts, [1, 3, 2], strict=True))
    for node in (2, 0, 1):
        job.start_node(*layout[node], node, 3, lan.address)
    ranks = [report["environment"] for report in job.assert_ran_on(hosts_of(layout))]

    def values(name):
        return "".join(rank[name] for rank in ranks)

    assert (values("RANK"), values("WORLD_SIZE")) == ("012345", "666666")
    assert (values("LOCAL_RANK"), values("LOCAL_WORLD_SIZE")) == ("001201", "133322")
    assert (values("GROUP_RANK"), values("GROUP_WORLD_SIZE")) == ("011122", "333333")
    assert values("MASTER_ADDR") == lan.ip * 6
    for name in ("MASTER_PORT", "LIBDDP_JOB", "LIBDDP_TOKEN"):
        assert values(name) == ranks[0][name] * 6
    assert [process.output() for process in job.processes] == [""] * 3


def test_ddp_run_over_ipv6(cluster, job):
    a, b = cluster.add_host("a"), cluster.add_host("b")
    cluster.connect("eth0", {a: ["fd00::1/64"], b: ["fd00::2/64"]})
    job.start_nodes([(a, 1), (b, 1)], "[fd00::1]:29400")
    assert job.assert_ran_on([a, b])[1]["environment"]["MASTER_ADDR"] == "fd00::1"


@pytest.fixture(scope="module")
def spirals(tmp_path_factory, pytestconfig):
    root, library = pytestconfig.rootpath, Path(libddp.__file__).parent / "lib"
    program = tmp_path_factory.mktemp("example") / "spirals"
    flags = ["-O2", f"-I{root}/include", f"-Wl,-rpath,{library}"]
    inputs = [root / "examples" / "spirals.c", library / "libddp.so.1", "-lm"]
    subprocess.run(["cc", *flags, *inputs, "-o", program], check=True)
    return program


@pytest.mark.parametrize("counts", [[2, 2], [1, 3, 2]], ids=["2x2", "unequal"])
def test_the_example_learns_what_it_learns_on_one_host(lan, job, spirals, counts):
    alone = job.start(lan.hosts[0], [job.ddp, "run", "-n", sum(counts), spirals], sum(counts))
    assert job.codes() == [0]
    first, *_ = job.start_nodes(list(zip(lan.hosts, counts, strict=False)), lan.address, spirals)
    assert set(job.codes()) == {0}

    def figures(process):
        return [float(text) for text in re.findall(r"\d+\.\d+", process.output())]

    assert figures(alone)[-1] > 95
    assert figures(first) == pytest.approx(figures(alone), abs=1e-5)


def test_two_jobs_on_the_same_hosts(lan, new_job):
    jobs, layout = [new_job(), new_job()], [(lan.hosts[0], 1), (lan.hosts[1], 2)]
    for port, each in enumerate(jobs, lan.port):
        each.start_nodes(layout, f"{lan.ip}:{port}", *each.program("hold"))
    for each in jobs:
        eventually(lambda each=each: len(each.reports()) == 3)
    for each in jobs:
        each.release()
        each.assert_ran_on(hosts_of(layout))


def test_a_failure_on_one_node_ends_all_with_its_code(lan, job):
    program = shell("case $RANK in 0) ;; 3) echo bye; exit 7;; *) exec sleep 300;; esac")
    layout = list(zip(lan.hosts, [1, 2, 1], strict=True))
    first, second, third = job.start_nodes(layout, lan.address, "--grace=0.1", "--tag", *program)
    assert job.codes() == [7, 7, 7]
    assert "node 2 failed first, with code 7" in first.output()
    assert "stopped ranks 1, 2 with SIGTERM" in second.output()
    assert re.fullmatch(r"\[3\] bye\nddp run: rank 3 .* exited with code 7.\n", third.output())


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_launcher_ends_the_others(lan, job, victim):
    layout = [(host, 1) for host in lan.hosts]
    nodes = job.start_nodes(layout, lan.address, "--grace=0", *shell("echo up; exec sleep 300"))
    eventually(lambda: all(node.output() for node in nodes))
    nodes[victim].kill()
    assert job.codes() == [-signal.SIGKILL if node == victim else 1 for node in range(3)]
    assert "lost contact with another node" in nodes[2].output()


def test_a_cut_link_ends_the_job_on_both_sides(cluster, job):
    a, b = plain_hosts(cluster, "ab")
    command = ["--grace=0", *shell("echo up; exec sleep 300")]
    nodes = job.start_nodes([(a, 1), (b, 1)], "10.1.0.1:29400", *command, LIBDDP_HEARTBEAT=1)
    eventually(lambda: all(node.output() for node in nodes))
    b.cut("eth0")
    assert job.codes() == [1, 1]
    assert all("lost contact with another node" in node.output() for node in nodes)


def test_a_signal_ends_the_wait_for_other_nodes(lan, job):
    node = job.start_node(lan.hosts[0], 1, 0, 3, lan.address, "true", LIBDDP_LATE_WARNING=0.1)
    eventually(lambda: "waiting for ranks 1-2" in node.output())
    os.killpg(node.pid, signal.SIGTERM)
    assert job.codes() == [-signal.SIGTERM]


@pytest.mark.parametrize(
    ("second", "cause"), [((0, 2), "both claim to be rank 0"), ((1, 3), "size of 3, rank 0 has 2")]
)
def test_nodes_that_disagree_start_nothing(lan, job, second, cause):
    first = job.start_node(lan.hosts[0], 1, 0, 2, lan.address, LIBDDP_LATE_WARNING=0.05)
    eventually(first.output)
    job.start_node(lan.hosts[1], 1, *second, lan.address)
    assert (job.codes(), job.reports()) == ([1, 1], [])
    assert all(cause in process.output() for process in job.processes)


def generations(job):
    return {report["environment"]["LIBDDP_GENERATION"] for report in job.reports()}


def test_a_restart_includes_nodes_whose_ranks_had_succeeded(lan, job):
    source = 'case $LIBDDP_GENERATION$RANK in 01 | 10) exit 3;; 2?) exec "$@";; esac'
    layout = [(lan.hosts[0], 1), (lan.hosts[1], 2)]
    job.start_nodes(layout, lan.address, "--max-restarts=2", *shell(source), "-", *job.program())
    job.assert_ran_on(hosts_of(layout))
    assert generations(job) == {"2"}
    for process in job.processes:
        assert re.findall(r"restart (\d) of 2", process.output()) == ["1", "2"]


def test_a_lost_node_can_be_replaced(lan, job, new_job):
    source = '[ $LIBDDP_GENERATION = 1 ] && exec "$@"; echo up; exec sleep 300'
    command = ["--max-restarts=1", "--grace=0", *shell(source), "-", *job.program()]
    first = job.start_node(lan.hosts[0], 1, 0, 2, lan.address, *command)
    lost = new_job().start_node(lan.hosts[1], 1, 1, 2, lan.address, *command)
    eventually(lambda: first.output() and lost.output())
    lost.kill()
    eventually(lambda: "restart 1 of 1" in first.output())
    job.start_node(lan.hosts[2], 1, 1, 2, lan.address, *command)
    job.assert_ran_on([lan.hosts[0], lan.hosts[2]])


def test_a_signal_to_one_node_ends_the_job_without_a_restart(lan, job):
    command = ["--max-restarts=5", "--grace=0", *shell("echo up; exec sleep 300")]
    nodes = job.start_nodes([(host, 1) for host in lan.hosts[:2]], lan.address, *command)
    eventually(lambda: all(node.output() for node in nodes))
    nodes[1].terminate()
    assert job.codes() == [128 + signal.SIGTERM, -signal.SIGTERM]
    assert not any("restart" in node.output() for node in nodes)


def torchrun(ranks, *options):
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *options]


def name_hosts(lan):
    """torch needs every host's name to resolve."""
    for host in lan.hosts if hasattr(lan.hosts[0], "add_name") else ():
        for n, other in enumerate(lan.hosts, 1):
            host.add_name(other.name, f"10.1.0.{n}")


@pytest.mark.slow
def test_torchrun_with_unequal_nodes(lan, job):
    name_hosts(lan)
    layout = [(lan.hosts[0], 2), (lan.hosts[1], 1)]
    options = ["--nnodes=2", f"--master-addr={lan.ip}", f"--master-port={lan.port}", "--no-python"]
    for node, (host, ranks) in enumerate(layout):
        job.start(host, [*torchrun(ranks, *options, f"--node-rank={node}"), *job.program()], ranks)
    job.assert_ran_on(hosts_of(layout))


@pytest.mark.slow
def test_no_rank_outlives_torchruns_restart_into_the_next_generation(lan, job):
    """Node 1's rank catches the error and joins again, while node 0 has a new rank waiting."""
    name_hosts(lan)
    options = ["--nnodes=2", f"--master-addr={lan.ip}", f"--master-port={lan.port}", "--no-python"]
    for node, host in enumerate(lan.hosts[:2]):
        launcher = torchrun(1, *options, "--max-restarts=1", f"--node-rank={node}")
        job.start(host, [*launcher, *job.program("stale")])
    reports = job.assert_ran_on(lan.hosts[:2])
    assert [report["environment"]["TORCHELASTIC_RESTART_COUNT"] for report in reports] == ["1"] * 2
    assert "rank 0 never came" in job.processes[1].output()
