"""The run_ranks fixture must fail a test whenever a rank does."""

import os
import signal
import time

import pytest


def report_variables(suffix):
    return os.environ["RANK"] + suffix, os.environ.get("MASTER_ADDR"), os.getsid(0) == os.getpid()


def test_results_come_in_rank_order(run_ranks):
    results = run_ranks(3, report_variables, "!", env={"MASTER_ADDR": None})
    assert results == [("0!", None, True), ("1!", None, True), ("2!", None, True)]


def misbehave_on_rank_one(how):
    rank = int(os.environ["RANK"])
    if how == "assert":
        assert rank + 40 == 40
    elif rank == 1 and how == "exit":
        os._exit(0)
    elif rank == 1 and how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif rank == 1 and how == "hang":
        time.sleep(100)
    return rank


@pytest.mark.parametrize(
    ("how", "options", "report"),
    [
        ("assert", {}, r"(?s)rank 1 exited with 1.*\(1 \+ 40\) == 40"),
        ("exit", {}, "rank 1 exited with 0"),
        ("kill", {}, "rank 1 was killed by SIGKILL"),
        ("hang", {"timeout": 0.5}, "rank 1 was still running"),
        ("survive", {"killed": [1]}, "rank 1 exited with 0"),
    ],
)
def test_a_bad_end_fails_the_test(run_ranks, how, options, report):
    with pytest.raises(pytest.fail.Exception, match=report):
        run_ranks(2, misbehave_on_rank_one, how, **options)


def test_a_rank_may_be_expected_to_be_killed(run_ranks):
    assert run_ranks(2, misbehave_on_rank_one, "kill", killed=[1]) == [0, None]
