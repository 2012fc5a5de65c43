"""The pages' shell commands run where one machine suffices, and all name only what exists."""

import json
import os
import re
import shlex
import sys
import tomllib
from pathlib import Path

import pytest
from doc_blocks import BLOCKS, block_with, blocks_in
from shared_support import free_port
from source_tree import ROOT, output_of

import libddp

SHELL = [block for block in BLOCKS if block.language == "sh"]
ALL_COMMANDS = "".join(block.text for block in SHELL)
# tests/launchers and tests/ray start jobs with each launcher, and no script installs jq.
LEFT_OUT = re.compile(r"^(\w+=\S+ )?(srun|mpirun|torchrun|python -m libddp\.ray|jq) .*\n", re.M)
TRAIN = """
import sys

import libddp

comm = libddp.world()
comm.barrier()
sys.stdout.write(" ".join([f"{comm.rank}/{comm.size}", *sys.argv[1:]]) + "\\n")
"""


@pytest.fixture
def shell(ddp_command, tmp_path):
    """Runs commands beside the programs that the pages suppose. Returns the lines printed."""
    (tmp_path / "package").mkdir()
    for name in ("train.py", "train", "package/train.py"):
        (tmp_path / name).write_text(f"#!{sys.executable}{TRAIN}")
    (tmp_path / "train").chmod(0o755)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    variables = f"PATH={Path(ddp_command).parent}:{os.environ['PATH']}", "LIBDDP_TIMEOUT=60"

    def run(commands):
        script = LEFT_OUT.sub("", commands)
        return output_of("env", "-C", tmp_path, *variables, "bash", "-ec", script).splitlines()

    return run


def job_of(size, *arguments):
    return [" ".join([f"{rank}/{size}", *arguments]) for rank in range(size)]


def test_ddp_run_starts_a_script_a_program_and_a_module(shell):
    lines = shell(block_with("docs/cli.md", "--tag"))
    assert sorted(lines[:2]) == job_of(2, "--epochs", "3")
    assert sorted(lines[2:6]) == [f"[{rank}] {rank}/4" for rank in range(4)]
    assert sorted(lines[6:]) == job_of(2)


@pytest.mark.parametrize(
    ("page", "words", "size"),
    [("docs/launchers.md", "torchrun", 4), ("docs/servers.md", "--servers", 2)],
)
def test_a_job_starts(shell, page, words, size):
    assert sorted(shell(block_with(page, words))) == job_of(size)


@pytest.mark.parametrize(("page", "size"), [("README.md", 8), ("docs/cli.md", 12)])
def test_two_nodes_make_one_job(shell, page, size):
    block = block_with(page, "--node-rank 1").replace("node0:29400", f"127.0.0.1:{free_port()}")
    block = re.sub(r"train\.py *#.*", "printenv RANK &", block)
    assert sorted(map(int, shell(f"{block}wait"))) == list(range(size))


def test_ddp_bench_prints_a_table_and_csv(shell):
    lines = shell(block_with("docs/cli.md", "--format csv").replace("bench", "bench --calls 1"))
    assert any(line.split()[:1] == [str(25 << 20)] for line in lines)
    assert "4096" in lines[-2].split(",") and "1048576" in lines[-1].split(",")


def test_the_installed_package_finds_the_line(shell):
    block = block_with("docs/installing.md", "line.py")
    assert shell(block) == [block.split("# ")[1].strip()]


def test_the_command_line_overrides_the_config(tmp_path, monkeypatch):
    """In this process, since four ranks would each import torch."""
    (tmp_path / "run.toml").write_text(*blocks_in("docs/config.md", "toml"))
    words = shlex.split(block_with("docs/config.md", "ddp run"))
    monkeypatch.setattr(sys, "argv", words[words.index("train.py") :])
    monkeypatch.chdir(tmp_path)
    exec(block_with("docs/config.md", "from_args"), names := {})
    config = names["config"]
    assert (config.strategy, config.optimizer.params["lr"], config.epochs) == ("sharded", 3e-4, 10)


def test_each_rank_writes_a_timeline(shell, tmp_path):
    shell(block_with("docs/observing.md", "LIBDDP_TIMELINE"))
    timelines = [json.loads(path.read_text()) for path in tmp_path.glob("trace/*.json")]
    assert len(timelines) == 4
    assert all(isinstance(events, list) and "barrier" in str(events) for events in timelines)


@pytest.mark.parametrize("page", ["docs/security.md", "docs/servers.md"])
def test_a_token_is_made(shell, page):
    [token] = shell(block_with(page, "LIBDDP_TOKEN") + "printenv LIBDDP_TOKEN")
    assert re.fullmatch("[0-9a-f]{32}", token)


def test_all_are_valid_shell():
    for block in SHELL:
        assert output_of("bash", "-n", source=block.text) == ""


def test_the_files_and_presets_exist():
    paths = re.findall(
        r"(?<![\w/])(?:scripts|bench|examples|tests|bindings)/[-\w./]+", ALL_COMMANDS
    )
    assert len(paths) > 8 and [path for path in paths if not (ROOT / path).exists()] == []
    presets = json.loads((ROOT / "CMakePresets.json").read_text())["configurePresets"]
    assert set(re.findall(r"--preset (\w+)", ALL_COMMANDS)) <= {each["name"] for each in presets}


def test_the_variables_exist():
    settings = {setting.name for setting in libddp.settings().values()}
    assert set(re.findall(r"\bLIBDDP_\w+", ALL_COMMANDS)) <= settings
    builds = [ROOT / "CMakeLists.txt", *ROOT.glob("cmake/*.cmake")]
    builds += ROOT.glob("bindings/rust/*/build.rs")
    known = re.findall(r"\bDDP_\w+", "".join(path.read_text() for path in builds))
    assert set(re.findall(r"\bDDP_\w+", ALL_COMMANDS)) <= set(known)


@pytest.mark.parametrize("command", ["run", "serve", "bench", "doctor"])
def test_the_options_of_ddp_exist(ddp_command, command):
    usage = output_of(ddp_command, command, "--help")
    # Each option, with its value if it has one, up to the program.
    shown = re.findall(rf"\bddp {command}((?: -[-\w]+(?: [^-\s]\S*)?)*)", ALL_COMMANDS)
    options = set(re.findall(r" (-[-\w]+)", "".join(shown)))
    assert options and options <= set(re.findall(r" (--?[a-z][-a-z]*)", usage))


def test_the_rust_page_depends_on_a_crate_that_exists():
    [name] = tomllib.loads(*blocks_in("docs/rust.md", "toml"))["dependencies"]
    manifest = tomllib.loads((ROOT / "bindings" / "rust" / name / "Cargo.toml").read_text())
    assert manifest["package"]["name"] == name
