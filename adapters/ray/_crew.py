"""One generation of a group's actors."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray
from libddp import ArgumentError, ResourceError
from ray import cloudpickle

from ._actors import Failed, Server, Worker
from ._environment import rank_variables
from ._placement import Placement

# How long the other ranks get to report, once one has raised.
_GRACE_SECONDS = 10
_SECONDS_TO_LEAVE = 30
_DEATHS = (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError)


class ActorLost(Exception):
    """Says which actor died. Its cause is Ray's account."""


def pack_call(function: Callable[..., Any], *args: Any) -> bytes:
    try:
        return cloudpickle.dumps((function, args))  # type: ignore[no-any-return, no-untyped-call]
    except Exception as error:
        raise ArgumentError(
            f"The function, an argument or a global that it uses cannot be sent to the workers: "
            f"{error}. Create that object on the workers."
        ) from error


class Crew:
    def __init__(self) -> None:
        self.workers: list[Any] = []
        self.servers: list[Any] = []
        self.is_in_step = False
        """Whether the ranks have joined, and none is still in a call or has a failed world."""

    def start(
        self, workers: Placement, servers: Placement | None, job: Mapping[str, str], timeout: float
    ) -> None:
        self.workers = workers.start(Worker)
        self.servers = servers.start(Server) if servers else []
        sites = _get("worker", [worker.site.remote() for worker in self.workers], timeout)
        if self.servers:
            addresses = _get("server", [each.serve.remote(job) for each in self.servers], timeout)
            job = {**job, "LIBDDP_SERVERS": ",".join(addresses)}
        nodes = list(dict.fromkeys(site.node for site in sites))
        order = sorted(range(len(sites)), key=lambda index: nodes.index(sites[index].node))
        self.workers = [self.workers[index] for index in order]
        places = zip(self.workers, rank_variables([sites[index] for index in order]), strict=True)
        _get("worker", [worker.enter.remote({**job, **own}) for worker, own in places], timeout)
        self.is_in_step = True

    def call(self, packed: bytes) -> list[Any]:
        """Makes a call on all ranks. Raises what broke it, or ActorLost."""
        self.is_in_step = False
        call = ray.put(packed)
        waiting = {worker.call.remote(call): rank for rank, worker in enumerate(self.workers)}
        results: dict[int, bytes] = {}
        failures: list[Failed] = []
        deadline = math.inf
        while waiting and time.monotonic() < deadline:
            for ready in ray.wait(list(waiting), timeout=1)[0]:
                rank = waiting.pop(ready)
                outcome = _outcome(f"worker {rank}", ready)
                if isinstance(outcome, Failed):
                    failures.append(outcome)
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
                else:
                    results[rank] = outcome
        if not failures:
            self.is_in_step = True
            return [cloudpickle.loads(results[rank]) for rank in sorted(results)]
        first = min(failures)
        if first.raised.is_consequence:
            # libddp learns of a death before Ray does.
            self._look_for_deaths(waiting)
        self.is_in_step = not waiting and not any(each.broke_the_job for each in failures)
        raise first.exception()

    def _look_for_deaths(self, waiting: dict[Any, int]) -> None:
        probes = {ready: f"worker {rank}" for ready, rank in waiting.items()}
        probes |= {each.site.remote(): f"server {n}" for n, each in enumerate(self.servers)}
        deadline = time.monotonic() + _SECONDS_TO_LEAVE
        while probes and time.monotonic() < deadline:
            for ready in ray.wait(list(probes), timeout=1)[0]:
                outcome = _outcome(probes.pop(ready), ready)
                if isinstance(outcome, Failed) and not outcome.raised.is_consequence:
                    raise outcome.exception()

    def end(self, last: Callable[[], None] | None = None) -> None:
        """With `last`, workers that are in step run that and close their communicators first."""
        try:
            if last and self.is_in_step:
                leaving = [worker.leave.remote(last) for worker in self.workers]
                with contextlib.suppress(ActorLost):
                    _get("worker", leaving, _SECONDS_TO_LEAVE)
        finally:
            for actor in self.workers + self.servers:
                ray.kill(actor)
            self.workers, self.servers, self.is_in_step = [], [], False


def _outcome(who: str, promise: Any, timeout: float | None = None) -> Any:
    try:
        return ray.get(promise, timeout=timeout)
    except _DEATHS as error:
        raise ActorLost(f"{who} died") from error


def _get(role: str, promises: Sequence[Any], timeout: float) -> list[Any]:
    try:
        return [_outcome(f"{role} {n}", each, timeout) for n, each in enumerate(promises)]
    except ray.exceptions.GetTimeoutError:
        raise ResourceError(
            f"A {role} did not answer within {timeout:g} s. See `ray status` for nodes that "
            "are lost, or raise start_timeout."
        ) from None
