"""Times contenders case by case, in turn, and chooses the cases that fit a time budget."""

import heapq
import math
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tests.hosts.namespaces import LINK_ALLOWANCE

from bench import machine
from bench.contenders import Contender
from bench.job import Job, Refusal, WrongResult
from bench.report import KIB, MIB
from bench.timings import RIVALS, Case, Heat, Problem, Survey, family_of
from bench.workshop import BenchError, progress

KEY_SIZES = (8, 4 * KIB, MIB, 25 * MIB)
SECOND_SIZES = (64 * KIB, 256 * MIB, 1024 * MIB)
SHORTEST_TURN, LONGEST_TURN = 0.008, 0.1  # seconds of calls
MOST_FAILURES = 3
OUTCLASSED = 1.5


def reluctance(case: Case) -> float:
    """A case's seconds are multiplied by it, and the cheapest case goes next."""
    factor = 1.0 if case.size in KEY_SIZES else 2 if case.size in SECOND_SIZES else 4
    if case.collective != "allreduce":
        factor *= 24 if case.collective.endswith("v") else 12
    if case.dtype != "float32":
        factor *= 1.5 if "reduce" in case.collective else 6  # the others only move bytes
    return factor


@dataclass(frozen=True)
class Rules:
    ranks: int
    cpu_pair: str
    rounds: int
    seconds: float  # may be infinite
    seconds_per_byte: float  # a turn's cost, until it has been measured
    bytes_on_wire: Callable[[], int] | None = None  # so far, between the hosts
    link_bytes_per_second: float = math.inf

    def pause(self, case: Case) -> float:
        """Before each call, so that all find the limited link's allowance full."""
        return min(2 * case.size + KIB, LINK_ALLOWANCE) / self.link_bytes_per_second


class Contest:
    def __init__(self, field: Sequence[Contender], cases: Collection[Case], rules: Rules) -> None:
        self.field, self.cases, self.rules = list(field), cases, rules
        self.survey = Survey()
        self.jobs: dict[str, Job] = {}
        self.failures: Counter[str] = Counter()
        self.barred: set[tuple[str, Case]] = set()
        # What each contender's turns took, by collective and size.
        self.costs: defaultdict[tuple[str, str], dict[int, float]] = defaultdict(dict)
        self.deadline = time.monotonic() + rules.seconds
        even_share = rules.seconds / (len(cases) * len(field)) / 4
        self.turn_seconds = min(max(even_share, SHORTEST_TURN), LONGEST_TURN)
        self.shuffler = random.Random(0)

    def cost(self, contender: Contender, case: Case) -> float:
        """The seconds that a turn will take."""
        known = self.costs[contender.name, case.collective]
        if case.size in known:
            return known[case.size]
        least, rate = min(known.values(), default=self.turn_seconds), self.rules.seconds_per_byte
        if (size := max((size for size in known if size < case.size), default=0)) >= MIB:
            measured = (known[size] - least) / size
            rate = measured if size >= 16 * MIB and measured else max(measured, rate)
        return least + rate * case.size

    def entrants(self, case: Case) -> list[Contender]:
        """All, unless that is costly: then those that were outclassed at a smaller size rest."""
        able = [
            contender
            for contender in self.field
            if (contender.name, case) not in self.barred
            and (case.collective == "allreduce" or not contender.only_allreduce)
        ]
        costs = {contender.name: self.cost(contender, case) for contender in able}
        smaller = [c for c in self.survey.heats if c[:2] == case[:2] and MIB <= c.size < case.size]
        if not smaller or sum(costs.values()) < self.rules.seconds / 40:
            return able
        ranking = self.survey.heats[max(smaller)].ranking(*RIVALS)
        finalists: dict[str, str] = {}
        for each in (each for each in ranking if each.contender in costs):
            is_close = each.microseconds <= OUTCLASSED * ranking[0].microseconds
            is_cheap = costs[each.contender] < self.rules.seconds / 10
            if is_close or not finalists or (is_cheap and case.collective == "allreduce"):
                finalists.setdefault(family_of(each.contender), each.contender)
        return [c for c in able if c.family not in RIVALS or c.name in finalists.values()]

    def job_of(self, contender: Contender) -> Job | None:
        if contender.name not in self.jobs and contender in self.field:
            try:
                job = Job(contender, self.rules.ranks, self.rules.cpu_pair)
                self.jobs[contender.name] = job
                self.check_path(job)
            except BenchError as error:
                self.retire(contender, "starting", str(error))
        return self.jobs[contender.name] if contender in self.field else None

    def check_path(self, job: Job) -> None:
        """The hosts are one machine, and a library that finds that out would share memory."""
        if count := self.rules.bytes_on_wire:
            before = count()
            with suppress(Refusal):
                job.time(Case("allreduce", "bfloat16", 64 * KIB), 0, 60)
                if count() - before < 4 * 2 * 64 * KIB:
                    raise BenchError("Its data does not cross the link between the hosts.")

    def note(self, problem: Problem) -> None:
        progress(f"{problem.contender}, {problem.what}: {problem.reason}")
        self.survey.problems.append(problem)

    def retire(self, contender: Contender, what: str, reason: str) -> None:
        self.note(Problem(contender.name, what, reason))
        self.field.remove(contender)

    def disqualify(self, contender: Contender, case: Case, error: BenchError) -> None:
        is_wrong = isinstance(error, WrongResult)
        self.note(Problem(contender.name, case.title, str(error), is_wrong))
        self.barred.add((contender.name, case))
        self.survey.heats[case].bursts.pop(contender.name, None)
        if is_wrong:
            return
        self.jobs.pop(contender.name).close()
        self.barred |= {(contender.name, c) for c in self.cases if c[:2] == case[:2] and c > case}
        self.note(Problem(contender.name, f"{case.title} and larger", "Not tried again."))
        self.failures[contender.name] += 1
        if self.failures[contender.name] == MOST_FAILURES:
            self.retire(contender, "later cases", f"Dropped after {MOST_FAILURES} failures.")

    def take_turn(self, contender: Contender, case: Case) -> None:
        if not (job := self.job_of(contender)):
            return
        patience = max(min(60, self.rules.seconds / 10), 10) + 8 * self.cost(contender, case)
        start = time.monotonic()
        try:
            turn = job.time(case, self.turn_seconds, patience, self.rules.pause(case))
        except Refusal:
            self.barred |= {
                (contender.name, c) for c in self.cases if c[:2] == case[:2] and c >= case
            }
        except BenchError as error:
            self.disqualify(contender, case, error)
        else:
            self.survey.heats[case].add(contender.name, turn.bursts)
            self.costs[contender.name, case.collective][case.size] = time.monotonic() - start

    def run_heat(self, case: Case, entrants: list[Contender]) -> None:
        heat = self.survey.heats.setdefault(case, Heat())
        # The machine's speed drifts, so nobody keeps a place in the order.
        for contender in self.shuffler.sample(entrants, len(entrants)):
            self.take_turn(contender, case)
        for contender in entrants * 2:
            own = heat.best(contender.name)
            spare = min(self.deadline - time.monotonic(), self.rules.seconds / 100)
            if own and not own.is_comparable and self.cost(contender, case) < spare:
                self.take_turn(contender, case)

    def run_heats(self) -> None:
        # Several times its buffers, which a rank may copy.
        largest = machine.available_memory() // (5 * self.rules.ranks)
        queue = [(0.0, case, 0) for case in sorted(self.cases) if case.size <= largest]
        while queue:
            _, case, played = heapq.heappop(queue)
            entrants = self.entrants(case)
            seconds = sum(self.cost(contender, case) for contender in entrants)
            price = seconds * reluctance(case) * 12**played
            if queue and price > queue[0][0]:
                heapq.heappush(queue, (price, case, played))
            elif time.monotonic() + seconds < self.deadline or not self.survey.heats:
                self.run_heat(case, entrants)
                queue = self.requeued(queue, case, played + 1)

    def requeued(
        self, queue: list[tuple[float, Case, int]], case: Case, played: int
    ) -> list[tuple[float, Case, int]]:
        """A large case tells what its collective's other ones cost, so they are priced anew."""
        if case.size >= MIB:
            queue = [(0.0 if c[:2] == case[:2] else price, c, n) for price, c, n in queue]
        if played < self.rules.rounds:
            queue.append((0.0, case, played))
        heapq.heapify(queue)
        return queue

    def play(self) -> Survey:
        try:
            for contender in self.field.copy():
                if not contender.only_allreduce or "allreduce" in (c[0] for c in self.cases):
                    self.job_of(contender)
            self.run_heats()
        finally:
            for job in self.jobs.values():
                job.dismiss()
            for job in self.jobs.values():
                job.close()
        self.survey.unmeasured = set(self.cases) - self.survey.heats.keys()
        return self.survey
