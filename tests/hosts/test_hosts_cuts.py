"""A cut link or a vanished host is found by heartbeat, and the job never splits in two."""

import re
import sys
import time
from pathlib import Path

import pytest
from shared_support import eventually

PROGRAM = Path(__file__).with_name("surviving_rank.py")


def start(job, layout, heartbeat):
    command = [sys.executable, PROGRAM, job.folder]
    job.start_nodes(layout, "10.1.0.1:29400", "--keep-going", *command, LIBDDP_HEARTBEAT=heartbeat)
    size = sum(ranks for _, ranks in layout)
    await_size(job, range(size), size)


def await_size(job, ranks, size):
    files = [job.folder / f"size-{rank}" for rank in ranks]
    eventually(lambda: all(file.exists() and file.read_text() == str(size) for file in files))


def finish(job):
    job.release()
    assert set(job.codes()) == {0}
    return sorted(job.reports(), key=lambda report: report["rank"])


# Once the link is mended, the minority finds its connections closed, as if the others had exited.
@pytest.mark.parametrize("is_mended", [False, True])
def test_the_majority_goes_on_without_a_vanished_host(job, hosts, is_mended):
    a, b, c = hosts
    start(job, [(a, 2), (b, 1), (c, 2)], heartbeat=1.5)
    if is_mended:
        (job.folder / "wait-a").touch()
    a.cut("eth0")
    await_size(job, [2, 3, 4], 3)
    if is_mended:
        a.mend("eth0")
        (job.folder / "wait-a").unlink()
    eventually(lambda: len(job.reports()) == 2)

    reports = finish(job)
    assert ["excluded" in report for report in reports] == [True, True, False, False, False]
    for report in reports[2:]:
        assert report["members"] == [2, 3, 4]
        [failure] = report["failures"]
        assert f"(a, pid {reports[failure['culprit']]['pid']})" in failure["message"]
        assert "its host is down, or the network to it is cut" in failure["message"]


def test_of_two_hosts_that_lose_each_other_one_goes_on(job, hosts):
    a, b, c = hosts
    start(job, [(a, 1), (b, 1), (c, 1)], heartbeat=1.5)
    for host, other in ((b, "10.1.0.3"), (c, "10.1.0.2")):
        host.run(f"ip neigh replace {other} lladdr 02:00:00:00:00:99 nud permanent dev eth0")
    await_size(job, [0], 2)

    first, *others = finish(job)
    assert first["members"] in ([0, 1], [0, 2])
    assert {"rank 1", "rank 2"} <= set(
        re.findall(r"rank \d", first["failures"][0]["message"].lower())
    )
    assert {report["rank"]: report.get("members") for report in others} == {
        rank: first["members"] if rank in first["members"] else None for rank in (1, 2)
    }


def test_a_pause_that_is_shorter_than_the_heartbeat_harms_nothing(job, hosts):
    start(job, [(host, 1) for host in hosts], heartbeat=10)
    hosts[1].cut("eth0")
    time.sleep(1.5)
    hosts[1].mend("eth0")
    assert [(report["members"], report["failures"]) for report in finish(job)] == [
        ([0, 1, 2], [])
    ] * 3
