"""The checkpoints in one folder, as one process sees them. Nothing here communicates."""

import errno
import json
import os
import re
import shutil
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ._errors import CheckpointError, describe

FORMAT, VERSION = "libddp checkpoint", 1
MANIFEST, SUMS = "checkpoint.json", "checksums.txt"
# Of a checkpoint that is being written or deleted. No reader looks at these.
PARTIAL = ".partial-"

_NAME = re.compile(r"checkpoint-([0-9]+)-step-([0-9]+)")
_SUM = re.compile(r"([0-9a-f]{8} [0-9]+) (\S+)")
_CHUNK_BYTES = 1 << 19


class Checkpoint(NamedTuple):
    path: Path
    """Where hosts share no folder, it may exist only on others."""
    step: int
    metric: float | None
    world_size: int


class Listed(NamedTuple):
    number: int
    """Counts the saves. The highest is the latest, even if training went back some steps."""
    step: int
    name: str
    metric: float | None = None
    world_size: int = 0
    problem: str | None = None

    def public(self, folder: Path) -> Checkpoint:
        return Checkpoint(folder / self.name, self.step, self.metric, self.world_size)


def name_of(number: int, step: int) -> str:
    return f"checkpoint-{number:06}-step-{step}"


def entry_file(name: str) -> str:
    return f"{name}.safetensors"


def rank_file(rank: int) -> str:
    return f"rank.{rank}.safetensors"


def scan(folder: Path) -> list[Listed]:
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        return []
    if MANIFEST in names and SUMS in names:
        raise CheckpointError(
            f"{folder} is one checkpoint. Pass the folder that holds it, and choose it by its step."
        )
    found = []
    for match in filter(None, map(_NAME.fullmatch, names)):
        listed = Listed(int(match[1]), int(match[2]), match[0])
        try:
            manifest = read_manifest(folder / listed.name)
            fields = {name: manifest[name] for name in ("step", "metric", "world_size")}
            found.append(listed._replace(**fields))
        except (CheckpointError, ValueError, KeyError) as error:
            found.append(listed._replace(problem=describe(error)))
    return found


def read_manifest(path: Path) -> Any:
    manifest = json.loads(read_verified(path, MANIFEST, read_sums(path)))
    if (manifest["format"], manifest["version"]) != (FORMAT, VERSION):
        raise CheckpointError(
            f"It is a {manifest['format']} of version {manifest['version']}, and this libddp reads "
            f"version {VERSION}. Upgrade libddp."
        )
    if missing := set(manifest["files"]) - set(read_sums(path)):
        raise CheckpointError(f"{SUMS} is damaged: it lacks {min(missing)}.")
    return manifest


def read_sums(path: Path) -> dict[str, str]:
    lines = _read(path / SUMS).decode(errors="replace").splitlines()
    return {match[2]: match[1] for match in filter(None, map(_SUM.fullmatch, lines))}


def read_verified(path: Path, name: str, sums: Mapping[str, str]) -> bytes:
    if name not in sums:
        raise CheckpointError(f"{SUMS} is damaged: it lacks {name}.")
    data = _read(path / name)
    if _checksum(zlib.crc32(data), len(data)) != sums[name]:
        raise CheckpointError(f"{name} is damaged: its {len(data)} bytes do not match {SUMS}.")
    return data


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"{path.name} cannot be read: {error.strerror}.") from error


def claim(partial: Path) -> bool:
    """True for one of the ranks that share a folder, which then keeps it for this save."""
    partial.parent.mkdir(parents=True, exist_ok=True)
    try:
        partial.mkdir()
    except FileExistsError:
        return False
    for leftover in partial.parent.glob(f"{PARTIAL}*"):
        if leftover != partial:
            shutil.rmtree(leftover, ignore_errors=True)
    return True


def seal(path: Path) -> str:
    """Has a file reach the disk, and returns its checksum."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        crc = 0
        while chunk := file.read(_CHUNK_BYTES):
            crc = zlib.crc32(chunk, crc)
        return _checksum(crc, file.tell())


def _checksum(crc: int, size: int) -> str:
    """It has only accidents to find, and CRC-32 is up to ten times as fast as SHA-256."""
    return f"{crc:08x} {size}"


def write_manifest(partial: Path, listed: Listed, sums: Mapping[str, str]) -> None:
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "step": listed.step,
        "metric": listed.metric,
        "world_size": listed.world_size,
        "files": sorted(sums),
    }
    (partial / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
    sums = {**sums, MANIFEST: seal(partial / MANIFEST)}
    (partial / SUMS).write_text("".join(f"{sums[name]} {name}\n" for name in sorted(sums)))
    seal(partial / SUMS)
    _sync_folder(partial)


def commit(partial: Path, name: str) -> None:
    partial.rename(partial.with_name(name))
    _sync_folder(partial.parent)


def delete(path: Path) -> None:
    """It is hidden first, so that a kill leaves no half of a checkpoint."""
    if path.is_symlink():
        path.unlink()
    elif path.exists():
        shutil.rmtree(path.rename(path.with_name(PARTIAL + path.name)))


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot
            raise
    finally:
        os.close(descriptor)
