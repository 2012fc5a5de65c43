"""What the adapter depends on, and the programs that the manual shows."""

import re
import sys
from pathlib import Path

import jax
import pytest
from jax_support import XLA_FLAGS
from source_tree import ROOT, files_in, includes_of, output_of

import libddp

ADAPTER = ROOT / "adapters" / "jax"


@pytest.mark.both_jax_releases
def test_the_declarations_match_this_releases_header():
    folders = f"-I{ADAPTER / 'handlers'}", f"-isystem{jax.ffi.include_dir()}"
    source = Path(__file__).with_name("xla_api_matches.cc")
    assert output_of("c++", "-std=c++17", "-fsyntax-only", *folders, source) == ""


def test_jaxs_private_names_are_in_one_module():
    users = [path for path in files_in(ADAPTER, ".py") if "_src" in path.read_text()]
    assert users == [ADAPTER / "_internals.py"]


def test_the_handlers_reach_the_core_only_through_the_abi():
    for path in files_in(ADAPTER, ".c", ".h"):
        assert not any("/" in name for name in includes_of(path)), path
    handlers = Path(libddp.header_path()).parents[1] / "lib" / "libddp_jax.so"
    needed = re.findall(r"NEEDED.*\[(.*?)\.so", output_of("readelf", "-d", handlers))
    assert set(needed) <= {"libc", "libm", "libdl", "libpthread"}


@pytest.mark.slow
def test_the_examples_of_the_page_pass_their_assertions(ddp_command, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("XLA_FLAGS", XLA_FLAGS)
    page = (ROOT / "docs" / "jax.md").read_text()
    blocks = re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    (tmp_path / "page.py").write_text("".join([*blocks, "print('done')"]))
    assert output_of(ddp_command, "run", "-n", "2", tmp_path / "page.py").split() == ["done"] * 2


@pytest.mark.slow
def test_the_example_learns_the_same_alone_and_on_two_ranks(ddp_command, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    example = [sys.executable, ROOT / "examples" / "digits_jax.py"]
    pattern = r"loss ([\d.]+)\ntest accuracy: ([\d.]+)% \(ranks: (\d)\)\n$"
    alone, pair = (
        [float(number) for number in re.search(pattern, output_of(*launcher, *example)).groups()]
        for launcher in ([], [ddp_command, "run", "-n", "2"])
    )
    assert (alone[2], pair[2]) == (1, 2)
    assert min(alone[1], pair[1]) > 95
    assert pair[0] == pytest.approx(alone[0], rel=0.02)
