"""A folder of checkpoints, which all ranks use together."""

import builtins
import math
import os
import re
import secrets
import warnings
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, NoReturn, SupportsFloat, TypeVar

import libddp
from libddp import ArgumentError, Communicator
from libddp._sampler import whole_number
from libddp._world import latest

from .._randomness import random_state
from . import _folder
from ._errors import CheckpointError
from ._folder import Checkpoint, Listed
from ._loading import Damaged, Loading
from ._ranks import Ranks
from ._saving import Saving

_ENTRY_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,99}")
_Result = TypeVar("_Result")


class Checkpoints:
    """Every rank makes the same calls, with no rank test, and gets the same result or error.

    Args:
        folder: For this job alone. Hosts need not share it.
        keep: How many of the latest are kept, beside the best. None keeps all.
        best: Whether the lowest or the highest metric is the best.
        comm: The default is `libddp.world()`.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        keep: int | None = 3,
        best: Literal["min", "max"] = "min",
        comm: Communicator | None = None,
    ) -> None:
        if not isinstance(folder, str | os.PathLike) or "://" in str(folder):
            raise ArgumentError(f"The folder is {folder!r}. Pass a path in the file system.")
        if best not in ("min", "max"):
            raise ArgumentError(f"best is {best!r}. Pass 'min' or 'max'.")
        self.folder = Path(folder).expanduser().absolute()
        self._keep = None if keep is None else whole_number(keep, "keep", least=1)
        self._choose_best = min if best == "min" else max
        self._comm = comm

    def save(
        self,
        state: Mapping[str, Any],
        step: int,
        metric: SupportsFloat | None = None,
        per_rank: Mapping[str, Any] | None = None,
    ) -> Checkpoint:
        """Adds a checkpoint, whole or not at all, and then deletes those that are not kept.

        Args:
            state: By name, objects with `state_dict` and `load_state_dict`, plain data, arrays and
                pytrees. Every rank's `state_dict` is called, and rank 0's state is written.
            metric: Rank 0's decides which checkpoint is the best.
            per_rank: State of which each rank has its own. Random state is saved without asking.
        """
        ranks = self._ranks("save")
        names, step, score = _checked(
            ranks, lambda: (_names(state, per_rank), whole_number(step, "step"), _score(metric))
        )
        same = {"the names": names, "step": step}
        token, score = ranks.meet(same, [secrets.token_hex(8), score])[0]
        ranks.failure = f"Cannot save step {step} in {self.folder}; earlier checkpoints are whole."
        earlier = self._listed(ranks)
        number = earlier[-1].number + 1 if earlier else 1
        listed = Listed(number, step, _folder.name_of(number, step), score, ranks.size)
        saving = Saving(ranks, self.folder, token)
        saving.run(listed, state, {"random": random_state(), "per_rank": dict(per_rank or {})})
        ranks.each(lambda: self._prune([*earlier, listed]) if saving.keeps_folder else None)
        return listed.public(self.folder)

    def save_and_exit(
        self,
        state: Mapping[str, Any],
        step: int,
        metric: SupportsFloat | None = None,
        per_rank: Mapping[str, Any] | None = None,
        *,
        status: int = 0,
    ) -> NoReturn:
        """For when `should_stop` has turned true. No rank exits before the checkpoint is whole."""
        self.save(state, step, metric, per_rank)
        raise SystemExit(status)

    def load(
        self,
        state: MutableMapping[str, Any],
        which: str | int = "latest",
        per_rank: MutableMapping[str, Any] | None = None,
        *,
        random: bool = True,
    ) -> Checkpoint | None:
        """Loads the checkpoint "latest", "best" or of a step. None if no host has any.

        Objects with `load_state_dict` are loaded in place. Any other value in `state` is replaced
        by the saved one, to which it gives its types; None takes whatever was saved.

        Args:
            per_rank: The same for each rank's own state. A rank that is new keeps what it has.
            random: Whether the global random generators are restored.
        """
        ranks = self._ranks("load")
        names, which = _checked(ranks, lambda: (_names(state, per_rank), _which(which)))
        ranks.meet({"the names": names, "which": which})
        ranks.failure = f"Cannot load a checkpoint from {self.folder}."
        if not (all_listed := self._listed(ranks)):
            return None
        listed = self._choose(all_listed, which)
        ranks.failure = f"Cannot load {self.folder / listed.name}."
        try:
            Loading(ranks, self.folder, listed).run(state, per_rank or {}, random)
        except Damaged as error:
            way_back = _way_back(all_listed, listed)
            raise CheckpointError(f"{ranks.failure} {error} {way_back}") from None
        return listed.public(self.folder)

    def list(self) -> builtins.list[Checkpoint]:
        """Those of all hosts, oldest first. One whose manifest is damaged has a world size of 0."""
        ranks = self._ranks("list")
        ranks.meet({})
        return [listed.public(self.folder) for listed in self._listed(ranks)]

    def _ranks(self, verb: str) -> Ranks:
        return Ranks(libddp.world() if self._comm is None else latest(self._comm), verb)

    def _listed(self, ranks: Ranks) -> builtins.list[Listed]:
        """Of each name, the first rank's copy that can be read."""
        by_name: dict[str, Listed] = {}
        for found in ranks.each(partial(_folder.scan, self.folder)):
            for listed in map(Listed._make, found):
                if listed.name not in by_name or by_name[listed.name].problem:
                    by_name[listed.name] = listed
        return sorted(by_name.values(), key=lambda listed: (listed.number, listed.name))

    def _best(self, all_listed: builtins.list[Listed]) -> Listed | None:
        scored = [listed for listed in all_listed if listed.metric is not None]
        return self._choose_best(scored, key=lambda listed: listed.metric or 0, default=None)

    def _choose(self, all_listed: builtins.list[Listed], which: str | int) -> Listed:
        if which == "latest":
            return all_listed[-1]
        if which == "best":
            # One that cannot be read may be the best.
            unreadable = next((listed for listed in all_listed if listed.problem), None)
            if best := unreadable or self._best(all_listed):
                return best
            raise CheckpointError(f"No checkpoint in {self.folder} has a metric. Load 'latest'.")
        by_step = {listed.step: listed for listed in all_listed}
        if isinstance(which, int) and which in by_step:
            return by_step[which]
        raise CheckpointError(f"{self.folder} has steps {sorted(by_step)}, but no step {which}.")

    def _prune(self, all_listed: builtins.list[Listed]) -> None:
        if self._keep is None:
            return
        # What cannot be read is left alone: a newer libddp may have written it.
        readable = [listed for listed in all_listed if not listed.problem]
        last_of_step = {listed.step: listed for listed in readable}
        kept = [*sorted(last_of_step.values())[-self._keep :], self._best(readable)]
        for listed in readable:
            if listed not in kept:
                try:
                    _folder.delete(self.folder / listed.name)
                except OSError as error:
                    warnings.warn(f"An old checkpoint cannot be deleted: {error}", stacklevel=1)


def _checked(ranks: Ranks, check: Callable[[], _Result]) -> _Result:
    try:
        return check()
    except ArgumentError as error:
        ranks.comm.refuse(str(error))
        raise


def _names(state: Any, per_rank: Any) -> list[str]:
    for given in state, per_rank or {}:
        if not isinstance(given, Mapping):
            raise ArgumentError(
                f"The state is a {type(given).__name__}. Pass a dict such as {{'model': model}}."
            )
        for name in given:
            if not isinstance(name, str) or not _ENTRY_NAME.fullmatch(name):
                raise ArgumentError(
                    f"The state has the name {name!r}. Names become file names, so use up to 100 "
                    "letters, digits, _ and -, as in {'model': model}."
                )
    return list(state)


def _score(metric: Any) -> float | None:
    """A metric that is not finite is never the best."""
    if metric is None:
        return None
    try:
        score = float(metric.item() if hasattr(metric, "item") else metric + 0)
    except (TypeError, ValueError, RuntimeError):
        raise ArgumentError(f"The metric is {metric!r}. Pass one number, or None.") from None
    return score if math.isfinite(score) else None


def _which(which: Any) -> str | int:
    if not isinstance(which, str):
        return whole_number(which, "which")
    if which not in ("latest", "best"):
        raise ArgumentError(f"which is {which!r}. Pass 'latest', 'best' or a step.")
    return which


def _way_back(all_listed: list[Listed], damaged: Listed) -> str:
    others = [listed for listed in all_listed if listed != damaged and not listed.problem]
    if not others:
        return "Nothing was loaded. Restore it from a copy, or move it away to start afresh."
    return f"Nothing was loaded. Move it away to go back to {others[-1].name}, which is untouched."
