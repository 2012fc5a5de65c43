"""What a budget is spent on, with ranks that only move a clock."""

import math
from types import SimpleNamespace

import pytest
from bench import budget, contest
from bench.comparison import SETTINGS, Choice
from bench.contenders import Contender
from bench.job import Turn
from bench.report import MIB
from bench.timings import DTYPES, Burst, Case

COLLECTIVES = ("allreduce", "alltoall", "gatherv", "barrier")
SECONDS_PER_BYTE = {
    "libddp private": 2e-9,
    "ucc default": 4e-9,
    "ucc ring": 5e-9,
    "gloo free": 9e-9,
}


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    for module in (budget, contest):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def play(clock, monkeypatch):
    class Ranks:
        def __init__(self, contender, *_):
            self.rate = SECONDS_PER_BYTE[contender.name]

        def time(self, case, seconds, *_):
            clock.now += seconds + self.rate * case.size
            return Turn([Burst(1 + self.rate * case.size * 1e6 / 4, 100, 100)], 0)

        def close(self):
            pass

        dismiss = close

    monkeypatch.setattr(contest, "Job", Ranks)
    monkeypatch.setattr(contest.machine, "available_memory", lambda: 1 << 40)

    def play(seconds):
        clock.now = 0
        field = [Contender(*name.split(), []) for name in SECONDS_PER_BYTE]
        cases = list(Choice([], COLLECTIVES, DTYPES, None, 2, False).cases(SETTINGS["hosts"]))
        return contest.Contest(field, cases, contest.Rules(2, "", 2, seconds, 5e-9)).play()

    return play


def test_without_a_budget_everyone_runs_everything_in_each_round(play):
    survey = play(math.inf)
    assert not survey.unmeasured
    assert len(survey.heats) == 2 * (13 + 2 * 9) + 1
    for heat in survey.heats.values():
        assert {name: len(at["far"]) for name, at in heat.bursts.items()} == dict.fromkeys(
            SECONDS_PER_BYTE, 2
        )


@pytest.mark.parametrize("seconds", [3, 40])
def test_a_budget_is_used_and_kept(play, clock, seconds):
    survey = play(seconds)
    assert 0.8 * seconds < clock.now < 1.05 * seconds
    assert survey.unmeasured and not survey.unmeasured & survey.heats.keys()
    assert {case.collective for case in survey.heats} == set(COLLECTIVES)
    assert Case("allreduce", "float32", 25 * MIB) in survey.heats


def test_only_costly_cases_rest_the_outclassed(play):
    heats = play(100).heats
    assert set(heats[Case("alltoall", "float32", MIB)].bursts) == set(SECONDS_PER_BYTE)
    everyone_at_their_best = {"libddp private", "ucc default", "gloo free"}
    assert set(heats[Case("allreduce", "float32", 256 * MIB)].bursts) == everyone_at_their_best
    others = [
        heat for case, heat in heats.items() if case.size > 100 * MIB and case[0] != "allreduce"
    ]
    assert {frozenset(heat.bursts) for heat in others} == {
        frozenset({"libddp private", "ucc default"})
    }


def test_a_part_that_overspends_shortens_the_later_ones(clock):
    shares = budget.shares(["allreduce", "collectives", "allreduce"], 90)
    assert next(shares)[1] == pytest.approx(30)
    clock.now = 50
    assert next(shares)[1] == pytest.approx(20)
