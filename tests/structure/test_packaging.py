"""What `pip install .` needs on a machine that lacks the developers' tools."""

import re
import tomllib

from source_tree import ROOT, files_in


def test_pip_asks_for_a_cmake_that_every_part_accepts():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["scikit-build"]
    asked = tuple(map(int, settings["cmake"]["version"].removeprefix(">=").split(".")))
    for path in [ROOT / "CMakeLists.txt", *files_in("src", ".txt"), *files_in("bindings", ".txt")]:
        for needed in re.findall(r"cmake_minimum_required\(VERSION (\d+)\.(\d+)", path.read_text()):
            assert tuple(map(int, needed)) <= asked, path
