"""The benchmark's harness and contest, with real ranks of a library that is made to fail."""

import math
import os
import select
import shutil
import sys
from pathlib import Path

import pytest
from bench import tables
from bench.contenders import Contender
from bench.contest import Contest, Rules
from bench.job import Job, WrongResult
from bench.programs import HARNESS
from bench.report import KIB
from bench.timings import Case
from bench.workshop import C_FLAGS, NATIVE, BenchError, compiler, run

CPUS = sorted(os.sched_getaffinity(0))
CPU_PAIR = f"{CPUS[0]},{CPUS[-1]}"
RANKS = 3  # more than two sleep while they wait, which is cheap on a busy machine
SOUND, FAULTY = (Case("allreduce", "float32", size) for size in (8, 4 * KIB))


@pytest.fixture(scope="module")
def contender(tmp_path_factory):
    program = tmp_path_factory.mktemp("bench") / "faulty"
    sources = [Path(__file__).with_name("contender_faulty.c"), *(NATIVE / each for each in HARNESS)]
    run([*compiler(), *C_FLAGS, "-O0", *sources, "-o", program])
    ddp = shutil.which("ddp", path=Path(sys.executable).parent)

    def make(fault, ranks=RANKS):
        return Contender("mpich", fault, [ddp, "run", "-n", str(ranks), program])

    return make


@pytest.mark.parametrize(
    ("fault", "collective", "ranks"),
    [("last-value", "allreduce", 2), ("stale", "allreduce", 3), ("other-block", "alltoall", 4)],
)
def test_one_wrong_call_on_one_rank_is_caught(contender, fault, collective, ranks):
    with Job(contender(fault, ranks), ranks, CPU_PAIR) as job:
        with pytest.raises(WrongResult):
            job.time(Case(collective, "float32", 4 * KIB), 0, 60)
        turn = job.time(Case(collective, "float32", 8 * KIB), 0, 60)
    assert [burst.microseconds > 0 for burst in turn.bursts] == [True] * 3


def test_a_rank_that_hangs_is_ended(contender):
    with Job(contender("hang"), RANKS, CPU_PAIR) as job:
        ranks = [os.dup(pidfd) for pidfd in job._pidfds]
        with pytest.raises(BenchError, match="did not answer in time"):
            job.time(FAULTY, 0, 0)
    for pidfd in ranks:
        assert select.select([pidfd], [], [], 60)[0]
        os.close(pidfd)


def test_failures_are_reported_and_the_rest_is_timed(contender):
    field = [contender(fault) for fault in ("none", "stale", "crash", "unstartable")]
    refused = Case("allreduce", "bfloat16", 8)
    contest = Contest(field, [SOUND, FAULTY, refused], Rules(RANKS, CPU_PAIR, 1, math.inf, 1e-9))
    contest.turn_seconds = 0
    survey = contest.play()

    assert set(survey.heats[SOUND].bursts) == {"mpich none", "mpich stale", "mpich crash"}
    assert set(survey.heats[FAULTY].bursts) == {"mpich none"}
    assert not survey.heats[refused].bursts
    rows = tables.section("allreduce", survey).markdown.splitlines()
    for words in (
        ("mpich stale", "allreduce, float32, 4 KiB", "The result is wrong."),
        ("mpich crash", "allreduce, float32, 4 KiB", "out of luck"),
        ("mpich unstartable", "starting", r"no \| licence"),
    ):
        assert any(all(word in row for word in words) for row in rows), words
