"""Runs a framework's pipeline example and its part of the page, on a rank that has imported it."""

import contextlib
import io
import re
import runpy
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_page(heading):
    section = (ROOT / "docs" / "pipeline.md").read_text().split(f"\n## {heading}\n")[1]
    blocks = re.findall(
        r"^```python\n(.*?)^```", section.split("\n## ")[0], re.DOTALL | re.MULTILINE
    )
    assert blocks
    exec("".join(blocks), {})


def accuracy_of_example(name):
    """None on the ranks that print nothing."""
    sys.argv = [str(ROOT / "examples" / name), "--steps", "40"]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(sys.argv[0], run_name="__main__")
    found = re.search(r"test accuracy: ([\d.]+)%", output.getvalue())
    return found and float(found[1])
