"""`ddp serve` and `ddp run --servers`, on one host and across a network."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest
from shared_support import eventually
from sites import PretendedHost, bytes_sent, listeners, plain_hosts

STEPS = 100
AFTER_ALL_STEPS = pytest.approx(-STEPS * (STEPS + 1) / 2)
STEP_BYTES = 70335 * 8
SECRET = {"LIBDDP_TOKEN": "the job's"}


def program(job, strategy, staleness=0, steps=STEPS):
    path = Path(__file__).with_name("served_rank.py")
    return [sys.executable, path, job.folder, strategy, staleness, steps]


def await_training(job, ranks):
    def has_come_or_ended():
        has_ended = any(process.poll() is not None for process in job.processes)
        return has_ended or len(list(job.folder.glob("training-*"))) == ranks

    eventually(has_come_or_ended)


def serve(job, host, address, *options, **variables):
    """Gives the process, and the address that it shows."""
    server = job.start(host, [job.ddp, "serve", "--address", address, *options], **variables)
    return server, eventually(lambda: re.search(r"Serving at (\S+)\n", server.output()))[1]


def server_pids(session):
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            words = (folder / "cmdline").read_text(errors="replace").split("\0")
            if os.getsid(int(folder.name)) == session and words[1:2] == ["serve"]:
                found.append(int(folder.name))
        except OSError:  # it has just ended
            pass
    return sorted(found)


def test_servers_start_beside_the_ranks_and_end_with_them(job):
    command = [job.ddp, "run", "-n", 2, "--servers", 3, *program(job, "parameter_server", steps=0)]
    launcher = job.start(PretendedHost(), command, 2)
    await_training(job, 2)
    assert len(server_pids(launcher.pid)) == 3
    # As from a scheduler: the ranks that outlast this can still use their servers.
    for pid in server_pids(launcher.pid):
        os.kill(pid, signal.SIGUSR1)
        os.kill(pid, signal.SIGTERM)
    job.release()
    assert job.codes() == [0]
    assert server_pids(launcher.pid) == []
    assert [(each["size"], each["servers"].count("@")) for each in job.reports()] == [(2, 3)] * 2


def test_a_killed_server_is_named_by_every_rank_and_by_the_launcher(job):
    options = ["-n", 2, "--servers", 2, "--grace", 60]
    command = [job.ddp, "run", *options, *program(job, "byteps", steps=0)]
    launcher = job.start(PretendedHost(), command, 2)
    await_training(job, 2)
    victim = server_pids(launcher.pid)[0]
    os.kill(victim, signal.SIGKILL)
    assert job.codes() == [128 + signal.SIGKILL]
    assert re.search(rf"server \d \(pid {victim}\) was ended by signal 9.*\n$", launcher.output())
    assert [each["error"] for each in job.reports()] == ["PeerLostError"] * 2
    assert all(re.search(rf"server \d \(.*pid {victim}\)", r["message"]) for r in job.reports())


def test_one_server_serves_job_after_job_and_exits_when_idle(new_job):
    serving, host = new_job(), PretendedHost()
    server, address = serve(serving, host, "127.0.0.1:0", "--idle", 600, **SECRET)
    for job, token in (
        (new_job(), "the job's"),
        (new_job(), "another's"),
        (new_job(), "the job's"),
    ):
        command = program(job, "parameter_server", steps=2)
        job.start(host, command, LIBDDP_SERVERS=address, LIBDDP_TOKEN=token)
        assert job.codes() == [token == "another's"]
        [report] = job.reports()
        assert "LIBDDP_TOKEN" in report["message"] if job.codes()[0] else report["value"] == -3
    server.terminate()
    assert server.wait() == 0
    assert "Sets: 2. Bytes received: " in server.output()

    server, address = serve(serving, host, "127.0.0.1:0", "--idle", 0)
    serving.start(host, program(serving, "parameter_server", steps=2), LIBDDP_SERVERS=address)
    assert serving.codes() == [0, 0, 0]


@pytest.mark.parametrize(("strategy", "share"), [("byteps", 2 / 4 * 2), ("parameter_server", 3)])
def test_a_spare_host_takes_its_share(job, new_job, hosts, strategy, share):
    a, b, c = hosts
    c.add_name("spare", "10.1.0.3")
    serve(new_job(), c, "spare:7000", **SECRET)
    for host in (a, b):
        host.add_name("spare", "10.1.0.3")
    command, variables = program(job, strategy), {"LIBDDP_SERVERS": "spare:7000"} | SECRET
    job.start_nodes([(a, 2), (b, 1)], "10.1.0.1:29400", *command, **variables)
    assert job.codes() == [0, 0]
    assert [each["value"] for each in job.reports()] == [AFTER_ALL_STEPS] * 3
    assert bytes_sent(c, "eth0") == pytest.approx(share * STEPS * STEP_BYTES, rel=0.1)


def test_the_servers_of_each_node_serve_all_nodes(job, hosts):
    a, b, _ = hosts
    command = ["--servers", 1, *program(job, "parameter_server")]
    job.start_nodes([(a, 1), (b, 1)], "10.1.0.1:29400", *command)
    assert job.codes() == [0, 0]
    assert [each["value"] for each in job.reports()] == [AFTER_ALL_STEPS] * 2
    assert len({each["servers"] for each in job.reports()}) == 2
    assert bytes_sent(b, "eth0") == pytest.approx(STEPS * STEP_BYTES, rel=0.1)
    assert listeners(a) == listeners(b) == []


def test_a_cut_off_worker_is_left_behind_and_blames_the_server(job, new_job, cluster):
    *workers, spare = plain_hosts(cluster, "abcd")
    variables = {"LIBDDP_HEARTBEAT": 2, "LIBDDP_ADDRESS": "10.1.0.1:29400"}
    _, address = serve(new_job(), spare, "10.1.0.4:0", **variables)
    variables |= {"LIBDDP_SERVERS": address, "WORLD_SIZE": 3, "LIBDDP_JOB": job.folder}
    for rank, host in enumerate(workers):
        job.start(host, program(job, "parameter_server", 2, 0), RANK=rank, **variables)
    await_training(job, 3)
    workers[0].cut("eth0")
    job.processes[0].wait(60)
    job.release()
    assert job.codes() == [1, 0, 0]
    first, *rest = sorted(job.reports(), key=lambda report: report["rank"])
    assert f"server 0 ({address}" in first["message"] and "LIBDDP_HEARTBEAT" in first["message"]
    assert [each["lost"] for each in rest] == [[0], [0]]
    assert rest[0]["value"] == rest[1]["value"]
