"""Loads one checkpoint. A rank with no good copy of a file gets it from a rank that has one."""

from collections.abc import Collection, Mapping, MutableMapping
from functools import partial
from pathlib import Path
from typing import Any

from .._randomness import default_seed, derive_seed, seed_process, set_random_state
from . import _folder
from ._decode import Restored
from ._errors import CheckpointError
from ._files import Saved, from_bytes
from ._folder import Listed, entry_file, rank_file
from ._ranks import Ranks

State = MutableMapping[str, Any]


class Damaged(CheckpointError):
    """No rank has a good copy of a file."""


class Loading:
    def __init__(self, ranks: Ranks, folder: Path, listed: Listed) -> None:
        self.ranks, self.listed, self.path = ranks, listed, folder / listed.name
        self._own_file = rank_file(ranks.rank) if ranks.rank < listed.world_size else None
        self._sums: dict[str, str] = {}
        self._files: dict[str, bytes] = {}
        self._problems: dict[str, str] = {}
        self._entries: dict[str, Restored] = {}
        self._own_entries: dict[str, Restored] = {}
        self._random: Any = None

    def run(self, state: State, per_rank: State, random: bool) -> None:
        """Nothing is changed until every rank has read all, and has found that it fits."""
        ranks = self.ranks
        self._agree_on_sums()
        wanted = [*map(entry_file, state), self._own_file]
        self._fetch([name for name in self._sums if name in wanted])
        ranks.each(partial(self._fit, state, per_rank))
        for name in list(state):
            ranks.failure = f"Cannot load {name!r} from {self.path}."
            ranks.each(partial(self._apply, state, name))
        ranks.failure = f"Cannot load the ranks' own state from {self.path}."
        ranks.each(partial(self._apply_own, per_rank, random))

    def _agree_on_sums(self) -> None:
        if self.listed.problem:
            raise Damaged(self.listed.problem)
        ranks = self.ranks
        has_it = ranks.each(lambda: self.listed in _folder.scan(self.path.parent))
        if not any(has_it):
            raise Damaged("It has been deleted.")
        root = has_it.index(True)
        sums = ranks.each(lambda: _folder.read_sums(self.path) if ranks.rank == root else None)
        self._sums = sums[root]

    def _fetch(self, needed: list[str]) -> None:
        ranks = self.ranks
        lacking = ranks.each(partial(self._read, needed))
        for name in sorted({name for names in lacking for name in names}):
            offers = ranks.each(partial(self._offer, name))
            root = next((rank for rank, size in enumerate(offers) if isinstance(size, int)), None)
            if root is None:
                raise Damaged(next(filter(None, offers), "It has been deleted."))
            ranks.each(partial(self._pass_on, name, root, offers[root], name in needed))

    def _read(self, names: Collection[str]) -> list[str]:
        """Returns those of which this rank has no good copy."""
        for name in names:
            if name not in self._files and name not in self._problems:
                try:
                    self._files[name] = _folder.read_verified(self.path, name, self._sums)
                except CheckpointError as error:
                    self._problems[name] = str(error)
        return [name for name in names if name in self._problems]

    def _offer(self, name: str) -> int | str | None:
        """The file's size, what is wrong with it, or None if this host lacks the checkpoint."""
        if not self._read([name]):
            return len(self._files[name])
        return self._problems[name] if self.path.exists() else None

    def _pass_on(self, name: str, root: int, size: int, is_needed: bool) -> None:
        data = bytearray(self._files[name] if self.ranks.rank == root else size)
        self.ranks.broadcast(data, root)
        if not is_needed:
            self._files.pop(name, None)
        elif name not in self._files:
            self._files[name] = bytes(data)

    def _open(self, name: str) -> Saved:
        return from_bytes(self._files.pop(name), name)

    def _fit(self, state: State, per_rank: State) -> None:
        _require(state, [name for name in state if entry_file(name) in self._files], "")
        for name, template in state.items():
            if entry_file(name) in self._files:
                self._entries[name] = Restored(self._open(entry_file(name)), template, name)
        if self._own_file is None:
            return
        structure, arrays = self._open(self._own_file)
        parts = dict(structure[1:])
        self._random = Restored(Saved(parts["random"], arrays), None, "random").apply()
        nodes = {name: node for name, node in parts["per_rank"][1:] if node is not None}
        _require(per_rank, nodes, " for each rank")
        for name, template in per_rank.items():
            if name in nodes:
                self._own_entries[name] = Restored(Saved(nodes[name], arrays), template, name)

    def _apply(self, state: State, name: str) -> None:
        if name in self._entries:
            state[name] = self._entries.pop(name).apply()

    def _apply_own(self, per_rank: State, random: bool) -> None:
        for name, restored in self._own_entries.items():
            per_rank[name] = restored.apply()
        if random and self._random is not None:
            set_random_state(self._random)
        elif random:
            seed_process(derive_seed("new rank", default_seed(), self.listed.step, self.ranks.rank))


def _require(templates: Mapping[str, Any], saved: Collection[str], where: str) -> None:
    for name, template in templates.items():
        if template is not None and name not in saved:
            raise CheckpointError(f"It has no {name!r}{where}. Leave that out, or pass None.")
