"""The examples of docs/data.md and docs/checkpoints.md run as they are printed."""

import os
import re
from pathlib import Path

import pytest
from trainer_support import PRELOAD

DOCS = Path(__file__).parents[2] / "docs"


def run_page(page, folder):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    os.chdir(folder)
    exec(compile("".join(blocks), page, "exec"), {})
    return len(blocks)


@pytest.mark.parametrize("page", ["data.md", "checkpoints.md"])
def test_the_examples_pass_their_assertions(run_ranks, tmp_path, page):
    assert min(run_ranks(2, run_page, DOCS / page, tmp_path, preload=PRELOAD)) >= 3
