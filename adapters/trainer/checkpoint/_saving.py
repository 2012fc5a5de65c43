"""Writes one checkpoint, whole, into every folder that the ranks see."""

import contextlib
import shutil
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from . import _folder
from ._encode import encode
from ._errors import CheckpointError
from ._files import Encoded, write_file
from ._folder import Listed
from ._ranks import Ranks

_CHUNK_BYTES = 16 << 20


class Saving:
    def __init__(self, ranks: Ranks, folder: Path, token: str) -> None:
        self.ranks, self.partial = ranks, folder / f"{_folder.PARTIAL}{token}"
        self.keeps_folder = False
        self._written: dict[str, tuple[str, int]] = {}

    def run(self, listed: Listed, state: Mapping[str, Any], own_state: Mapping[str, Any]) -> None:
        ranks = self.ranks
        try:
            ranks.each(self._claim)
            for name, value in state.items():
                ranks.each(partial(self._write_entry, name, value))
            written = ranks.each(partial(self._write_own, own_state))
            sums = {name: digest for files in written for name, (digest, _) in files.items()}
            lacking = ranks.each(partial(self._lacking, sums))
            for name in sorted({name for names in lacking for name in names}):
                owner = next(rank for rank, files in enumerate(written) if name in files)
                wanted = name in lacking[ranks.rank]
                ranks.each(partial(self._copy, name, owner, *written[owner][name], wanted=wanted))
            ranks.each(partial(self._finish, listed, sums))
            ranks.each(partial(self._commit, listed))
        except BaseException:
            if self.keeps_folder:
                shutil.rmtree(self.partial, ignore_errors=True)
            raise

    def _claim(self) -> None:
        self.keeps_folder = _folder.claim(self.partial)

    def _write_entry(self, name: str, value: Any) -> None:
        # Every rank encodes, because a state_dict() may be collective.
        encoded = encode(value, name, strict=self.ranks.rank == 0)
        if self.ranks.rank == 0 and value is not None:
            self._write(_folder.entry_file(name), encoded)

    def _write_own(self, own_state: Mapping[str, Any]) -> dict[str, tuple[str, int]]:
        self._write(_folder.rank_file(self.ranks.rank), encode(own_state, "state"))
        return self._written

    def _write(self, name: str, encoded: Encoded) -> None:
        path = self.partial / name
        write_file(encoded, path)
        self._written[name] = _folder.seal(path), path.stat().st_size

    def _lacking(self, sums: Mapping[str, str]) -> list[str]:
        return [name for name in sums if self.keeps_folder and not (self.partial / name).exists()]

    def _copy(self, name: str, owner: int, digest: str, size: int, *, wanted: bool) -> None:
        """A rank whose disk fails goes on to the last chunk, so that the ranks stay in step."""
        path, sends, failure = self.partial / name, self.ranks.rank == owner, None
        buffer = memoryview(bytearray(min(size, _CHUNK_BYTES)))

        @contextlib.contextmanager
        def noting_failure() -> Iterator[None]:
            nonlocal failure
            try:
                yield
            except OSError as error:
                failure = failure or error

        for offset in range(0, size, _CHUNK_BYTES):
            chunk = buffer[: size - offset]
            if sends:
                with noting_failure(), path.open("rb") as source:
                    source.seek(offset)
                    source.readinto(chunk)
            self.ranks.broadcast(chunk, owner)
            if wanted and failure is None:
                with noting_failure(), path.open("ab" if offset else "wb") as copy:
                    copy.write(chunk)
        if failure is not None:
            raise failure
        if wanted and _folder.seal(path) != digest:
            raise CheckpointError(f"The copy of {name} from rank {owner} is not what it wrote.")

    def _finish(self, listed: Listed, sums: Mapping[str, str]) -> None:
        if self.keeps_folder:
            _folder.write_manifest(self.partial, listed, sums)

    def _commit(self, listed: Listed) -> None:
        if self.keeps_folder:
            _folder.commit(self.partial, listed.name)
