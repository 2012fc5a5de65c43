"""Completes the Python package around what CMake installed in FOLDER/libddp, as a wheel would.

For scripts/gpu-check, which cannot count on pip's build back end or on a network to fetch it.
"""

import importlib.util
import re
import shutil
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def copy_sources(site: Path, packages: dict[str, str]) -> None:
    for name, source in packages.items():
        links = [each.name for each in (ROOT / source).iterdir() if each.is_symlink()]
        skipped = shutil.ignore_patterns("__pycache__", *links)
        shutil.copytree(ROOT / source, site / name, ignore=skipped, dirs_exist_ok=True)


def write_metadata(site: Path, entry_points: dict[str, dict[str, str]]) -> None:
    header = (ROOT / "include" / "ddp_abi.h").read_text()
    version = ".".join(re.findall(r"DDP_VERSION_[A-Z]+ = (\d+)", header))
    folder = site / f"libddp-{version}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: libddp\nVersion: {version}\n")
    with (folder / "entry_points.txt").open("w") as file:
        for group, entries in entry_points.items():
            print(f"[{group}]", file=file)
            for name, target in entries.items():
                print(f"{name} = {target}", file=file)


def link_nccl(site: Path) -> None:
    """libddp looks for pip's NCCL beside its own package."""
    nvidia = importlib.util.find_spec("nvidia")
    for folder in map(Path, (nvidia and nvidia.submodule_search_locations) or ()):
        if (folder / "nccl").is_dir():
            (site / "nvidia").symlink_to(folder)
            return


def main(site: Path) -> None:
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    copy_sources(site, settings["tool"]["scikit-build"]["wheel"]["packages"])
    write_metadata(site, settings["project"]["entry-points"])
    link_nccl(site)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
