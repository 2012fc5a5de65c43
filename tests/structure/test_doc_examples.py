"""The pages whose examples form one program run as they are printed, on two ranks."""

from pathlib import Path

import pytest
from doc_blocks import blocks_in
from source_tree import HEADER, output_of

import libddp


def program_in(page, language):
    return "".join(blocks_in(f"docs/{page}", language))


@pytest.mark.parametrize(
    "page",
    ["python.md", "adapters.md", "servers.md", pytest.param("pytorch.md", marks=pytest.mark.slow)],
)
def test_the_python_examples_pass_their_assertions(ddp_command, tmp_path, page):
    script = tmp_path / "example.py"
    script.write_text(program_in(page, "python"))
    output_of(ddp_command, "run", "-n", "2", script)


@pytest.mark.parametrize(
    ("page", "line"),
    {
        "c-api.md": "loss 0.5, gradient 0.5, of 64 samples",
        "strategies.md": "y = 2.00 x + 1.00",
    }.items(),
)
def test_the_c_examples_print_their_results(ddp_command, tmp_path, page, line):
    program, library = tmp_path / "example", Path(libddp.library_path())
    flags = ["-Wall", "-Werror", "-I", HEADER.parent, f"-Wl,-rpath,{library.parent}", "-o", program]
    output_of("cc", *flags, "-xc", "-", "-xnone", library, source=program_in(page, "c"))
    lines = output_of(ddp_command, "run", "-n", "2", program).splitlines()
    assert lines == [line] * 2
