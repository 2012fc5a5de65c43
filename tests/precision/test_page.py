"""The examples of docs/mixed-precision.md run as they are printed, on two pretended hosts."""

import re

import pytest
from source_tree import ROOT, output_of


@pytest.mark.slow
def test_the_examples_pass_their_assertions(ddp_command, tmp_path):
    page = (ROOT / "docs" / "mixed-precision.md").read_text()
    blocks = re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    assert blocks
    script = tmp_path / "example.py"
    script.write_text("".join(blocks))
    output_of("env", "LIBDDP_HOST_RANKS=1", ddp_command, "run", "-n", "2", script)
