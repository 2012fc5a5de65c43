"""A group of workers, as its driver sees it."""

import contextlib
import logging
import os
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

import ray
from libddp import ArgumentError, PeerLostError, StateError
from libddp.trainer import Operator, checkpoint

from . import _operating
from ._crew import ActorLost, Crew, pack_call
from ._environment import callers_settings, job_variables
from ._placement import Placement, make_bundle

_Result = TypeVar("_Result")
_Path = str | os.PathLike[str]
_log = logging.getLogger("libddp")


class WorkerGroup:
    """The ranks of one job, as actors in a placement group. Use a group from one thread at a time.

    Args:
        world_size: The number of workers.
        resources_per_worker: Ray's custom resources, to choose nodes. Likewise for servers.
        initialization_hook: Runs first in each new worker, with its rank's variables set.
        servers: Dedicated servers for the parameter server and BytePS, as further actors.
        placement: Ray's strategy for the workers. Servers are spread.
        name: For Ray's tools and for messages. No two groups of a Ray namespace share one.
        max_retries: How often in the group's life dead actors are replaced.
        start_timeout: Seconds to wait for resources, and for an actor to start.
    """

    def __init__(
        self,
        world_size: int,
        *,
        cpus_per_worker: float = 1,
        gpus_per_worker: int = 0,
        resources_per_worker: Mapping[str, float] | None = None,
        initialization_hook: Callable[[], object] | None = None,
        servers: int = 0,
        cpus_per_server: float = 1,
        resources_per_server: Mapping[str, float] | None = None,
        placement: str = "PACK",
        name: str | None = None,
        max_retries: int = 0,
        start_timeout: float = 600,
    ) -> None:
        _require_count("world_size", world_size, 1)
        _require_count("gpus_per_worker", gpus_per_worker, 0)
        _require_count("servers", servers, 0)
        _require_count("max_retries", max_retries, 0)
        if not isinstance(start_timeout, int | float) or not start_timeout > 0:
            raise ArgumentError(f"start_timeout is {start_timeout!r}. Pass seconds, above 0.")
        worker = make_bundle("worker", cpus_per_worker, gpus_per_worker, resources_per_worker)
        server = make_bundle("server", cpus_per_server, 0, resources_per_server)
        self.name = name or f"libddp-{uuid.uuid4().hex[:8]}"
        self.world_size = world_size
        self.max_retries = max_retries
        self.retries = 0
        self._hook = pack_call(_run_hook, initialization_hook) if initialization_hook else None
        self._settings = callers_settings()
        self._timeout = start_timeout
        self._generation = 0
        self._crew = Crew()
        self._set_up: bytes | None = None
        self._snapshot: tuple[bytes, list[bytes]] | None = None  # the job's, and each rank's
        self._placements: list[Placement] = []
        try:
            self._placements.append(Placement(self.name, world_size, worker, placement))
            if servers:
                self._placements.append(
                    Placement(f"{self.name}/servers", servers, server, "SPREAD")
                )
            for each in self._placements:
                each.wait(start_timeout)
            self._retrying(lambda: None)
        except BaseException:
            self.shutdown()
            raise

    # ---- Any function

    def run(self, function: Callable[..., _Result], *args: Any) -> list[_Result]:
        """Calls `function(*args)` on every rank, and returns each one's result."""
        call = pack_call(function, *args)
        return self._retrying(lambda: self._crew.call(call))

    # ---- An operator

    def setup(self, operator: Callable[[Any], Operator], config: Any = None) -> None:
        """Builds `operator(config)` on every rank, in place of an earlier one."""
        if not callable(operator):
            raise ArgumentError("The operator is no class. Pass MyOperator, not MyOperator().")
        call = pack_call(_operating.set_up, operator, config)
        self._set_up = self._snapshot = None
        self._change(call)
        self._set_up = call

    def train(self, num_steps: int | None = None) -> dict[str, float]:
        """Makes `num_steps` updates, or finishes the epoch. Returns their metrics."""
        metrics: dict[str, float] = self._operate("train", num_steps)
        return metrics

    def fit(self, epochs: int | None = None) -> list[Any]:
        """Runs the operator's whole loop, with the config's checkpoints. Returns its history."""
        history: list[Any] = self._operate("fit", epochs)
        return history

    def validate(self, num_steps: int | None = None) -> dict[str, float]:
        metrics: dict[str, float] = self._operate("validate", num_steps, changes=False)
        return metrics

    def get_parameters(self) -> dict[str, Any]:
        parameters: dict[str, Any] = self._operate("get_parameters", changes=False)
        return parameters

    def set_parameters(self, parameters: Mapping[str, Any]) -> None:
        self._operate("set_parameters", dict(parameters))

    def save_parameters(self, path: _Path) -> None:
        """Writes a safetensors file on the driver's disk, whole or not at all."""
        data = checkpoint.dumps(self.get_parameters())
        target = Path(path).expanduser()
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".partial-{uuid.uuid4().hex}")
        try:
            with open(partial, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def load_parameters(self, path: _Path) -> None:
        """Reads a safetensors file, or a checkpoint's folder, from the driver's disk."""
        self.set_parameters(checkpoint.load_weights(self.get_parameters(), path))

    def save(self, folder: _Path, metric: float | None = None) -> None:
        """Adds a whole checkpoint to a folder on the workers' disks."""
        self._operate("save", os.path.abspath(folder), metric, changes=False)

    def load(self, folder: _Path, which: str | int = "latest") -> bool:
        """Goes back to a checkpoint there. False if there is none."""
        return bool(self._operate("load", os.path.abspath(folder), which))

    def apply(self, function: Callable[..., _Result], *args: Any) -> list[_Result]:
        """Calls `function(operator, *args)` on every rank, and returns each one's result."""
        self._require_operator()
        return self._change(pack_call(_operating.apply, function, *args))

    # ---- The end

    def shutdown(self) -> None:
        """Ends the actors and frees their resources. A second call does nothing."""
        with contextlib.ExitStack() as afterwards:
            placements, self._placements, self._snapshot = self._placements, [], None
            if not ray.is_initialized():
                return
            for each in placements:
                afterwards.callback(each.remove)
            self._crew.end(_operating.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    # ---- Calls that outlive actors

    def _require_operator(self) -> None:
        self._require_open()
        if self._set_up is None:
            raise StateError(
                f"The group {self.name} has no operator, or lost it in a failure. Call setup, and "
                "load a checkpoint if there is one. With max_retries, a group keeps its state."
            )

    def _require_open(self) -> None:
        if not self._placements:
            raise StateError(f"The group {self.name} is shut down. Make a new one.")

    def _operate(self, method: str, *args: Any, changes: bool = True) -> Any:
        self._require_operator()
        call = pack_call(_operating.call, method, *args)
        return (self._change(call) if changes else self._retrying(lambda: self._crew.call(call)))[0]

    def _change(self, call: bytes) -> list[Any]:
        def attempt() -> list[Any]:
            results = self._crew.call(call)
            if self.max_retries:
                parts = self._crew.call(pack_call(_operating.take_snapshot))
                self._snapshot = parts[0][0], [own for _, own in parts]
            return results

        return self._retrying(attempt)

    def _retrying(self, attempt: Callable[[], _Result]) -> _Result:
        self._require_open()
        while True:
            try:
                if not self._crew.is_in_step:
                    self._start_crew()
                return attempt()
            except ActorLost as loss:
                if self.retries == self.max_retries:
                    raise PeerLostError(
                        f"In the group {self.name}, {loss}, and max_retries is {self.max_retries}"
                        + (": all are used up." if self.retries else ". Raise it to train on.")
                    ) from loss.__cause__
                self.retries += 1
                _log.warning(
                    "In the group %s, %s. Starting new actors: retry %d of %d.",
                    *(self.name, loss, self.retries, self.max_retries),
                )
            finally:
                if not self._crew.is_in_step:
                    self._crew.end()
                    if self._snapshot is None:
                        self._set_up = None

    def _start_crew(self) -> None:
        """All actors are new: a survivor's communicators have failed, and it may be stuck."""
        workers, *servers = self._placements
        job = job_variables(self._settings, self._generation)
        self._generation += 1
        try:
            self._crew.start(workers, servers[0] if servers else None, job, self._timeout)
            if self._hook:
                self._crew.call(self._hook)
            if self._set_up and self._snapshot:
                self._crew.call(self._set_up)
                self._crew.call(pack_call(_operating.restore_snapshot, *self._snapshot))
        except BaseException:
            self._crew.is_in_step = False
            raise


def _run_hook(hook: Callable[[], object]) -> None:
    hook()


def _require_count(name: str, count: object, least: int) -> None:
    if type(count) is not int or count < least:
        raise ArgumentError(f"{name} is {count!r}. Pass a whole number, {least} or more.")
