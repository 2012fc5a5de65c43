"""What a job shows to the network, and whom it lets in. tests/control has the handshake."""

import sys

import pytest
from shared_support import eventually
from sites import listeners, plain_hosts

# Connects many times; stays silent, stops half-way or sends noise; keeps all of it open.
STRAY = """
import random, socket, sys, time
magic, noise = b"\\x89libddp\\n", random.Random(1).randbytes(5000)
texts = [b"", magic[:3], b"GET / HTTP/1.1\\r\\n\\r\\n", noise, magic + noise]
links = [socket.create_connection((sys.argv[1], sys.argv[2])) for _ in range(150)]
for number, link in enumerate(links):
    try:
        link.send(texts[number % len(texts)])
    except OSError:
        pass
print("done", flush=True)
time.sleep(300)
"""


def one_host_variables(launcher, rank):
    if launcher == "srun":
        names = ["PROCID", "STEP_NUM_TASKS", "STEP_NUM_NODES", "STEP_ID", "STEP_NODELIST"]
        values = [rank, 2, 1, 0, "10.1.0.1"]
        return {f"SLURM_{name}": value for name, value in zip(names, values, strict=True)}
    variables = {"RANK": rank, "WORLD_SIZE": 2, "MASTER_PORT": 29500}
    return (
        variables
        | {
            "torchrun": {"MASTER_ADDR": "10.1.0.1", "LOCAL_WORLD_SIZE": 2},
            "by_hand": {"MASTER_ADDR": "localhost"},
            "address": {"LIBDDP_ADDRESS": "localhost:29400"},
            "store": {},
            "hosts": {"MASTER_ADDR": "localhost", "LIBDDP_HOST_RANKS": 1},
        }[launcher]
    )


@pytest.mark.parametrize("launcher", ["torchrun", "srun", "by_hand", "address", "store", "hosts"])
def test_a_job_on_one_host_listens_on_no_outside_address(cluster, job, launcher):
    a = cluster.add_host("a")
    cluster.connect("eth0", {a: ["10.1.0.1/24", "fd00::1/64"]})
    program = job.program(launcher, "hold")
    first = job.start(a, program, **one_host_variables(launcher, 0), LIBDDP_LATE_WARNING=0.1)
    eventually(first.output)
    seen = listeners(a)
    job.start(a, program, **one_host_variables(launcher, 1))
    eventually(lambda: len(job.reports()) == 2)
    seen += listeners(a)
    job.release()
    assert job.codes() == [0, 0] and not any("error" in report for report in job.reports())
    assert {address for address, _ in seen} <= {"127.0.0.1", "[::1]"}
    assert bool(seen) == (launcher in ("address", "hosts"))


@pytest.mark.parametrize("token", ["", "secret"])
def test_strays_from_another_host_neither_delay_nor_end_the_job(lan, job, new_job, token):
    variables = {"LIBDDP_ADDRESS": lan.address, "LIBDDP_TOKEN": token}
    eventually(job.start_rank(lan.hosts[0], 0, 2, **variables, LIBDDP_LATE_WARNING=0.05).output)
    stray = new_job().start(lan.hosts[2], [sys.executable, "-c", STRAY, lan.ip, lan.port])
    assert eventually(stray.output).startswith("done")
    job.start_rank(lan.hosts[1], 1, 2, **variables)
    job.assert_ran_on(lan.hosts[:2])


def test_a_node_without_the_token_is_turned_away_and_the_job_goes_on(lan, job, new_job):
    def start(of, host, node, **variables):
        return of.start_node(lan.hosts[host], 1, node, 2, lan.address, **variables)

    start(job, 0, 0, LIBDDP_TOKEN="secret")
    strangers = new_job()
    for token in ("", "guess"):
        start(strangers, 2, 1, LIBDDP_TOKEN=token)
    assert strangers.codes() == [1, 1]
    assert all("the same LIBDDP_TOKEN" in process.output() for process in strangers.processes)
    start(job, 1, 1, LIBDDP_TOKEN="secret")
    for report in job.assert_ran_on(lan.hosts[:2]):
        assert report["environment"]["LIBDDP_TOKEN"] == "secret"


def test_a_wrong_token_fails_at_once_on_a_derived_port(cluster, job):
    a, b = plain_hosts(cluster, "ab")
    master = {"MASTER_ADDR": "10.1.0.1", "MASTER_PORT": 29500}
    job.start_rank(a, 0, 2, **master, LIBDDP_TOKEN="secret")
    job.start_rank(b, 1, 2, **master, LIBDDP_TOKEN="guess")
    [report] = eventually(job.reports)
    assert report["error"] == "MismatchError" and "has another token" in report["message"]


def test_strays_at_the_ports_of_a_running_job_do_not_end_it(cluster, job, new_job):
    a, b = plain_hosts(cluster, "ab")
    job.start_nodes([(a, 1), (b, 1)], "10.1.0.1:29400", *job.program("hold"))
    eventually(lambda: len(job.reports()) == 2)
    strays = [new_job().start(b, [sys.executable, "-c", STRAY, *at]) for at in listeners(a)]
    assert [eventually(stray.output)[:4] for stray in strays] == ["done"] * 2
    job.release()
    job.assert_ran_on([a, b])
