"""A user's machine, as far as one process can pretend: no checkout, no .venv, few variables."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import cmake
import pytest
from source_tree import ROOT

# How to compile cheaply, and how to reach a package index.
KEPT = ("CC", "CFLAGS", "CMAKE_", "SKBUILD_", "PIP_", "SSL_", "REQUESTS_", "HOME", "TMPDIR")


@pytest.fixture(scope="session")
def build():
    assert "CCACHE_DIR" in os.environ, "Run these tests with `scripts/test packages`."
    return ROOT / "build" / "packages"


@pytest.fixture(scope="session")
def run(tmp_path_factory, build):
    """Runs a command in a clean environment; returns all that it printed."""
    tools, home = tmp_path_factory.mktemp("tools"), tmp_path_factory.mktemp("elsewhere")
    for program in Path(cmake.CMAKE_BIN_DIR).iterdir():
        (tools / program.name).symlink_to(program)
    (tools / "ninja").symlink_to(shutil.which("ninja"))
    path = [each for each in os.get_exec_path() if not Path(each).is_relative_to(ROOT / ".venv")]
    environment = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(KEPT) or name.upper().endswith("_PROXY")
    }
    environment["CCACHE_BASEDIR"] = os.path.realpath(tempfile.gettempdir())
    environment["PATH"] = os.pathsep.join([str(tools), *path])

    def run(*command, cwd=home, fails=False, **variables):
        __tracebackhide__ = True
        ended = subprocess.run(
            list(map(str, command)),
            cwd=cwd,
            env={**environment, **{name: str(value) for name, value in variables.items()}},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert bool(ended.returncode) == fails, f"{command}\n{ended.stdout}"
        return ended.stdout

    return run


@pytest.fixture(scope="session")
def git_url(tmp_path_factory, run):
    """A repository that holds the working tree, with the changes that are not committed yet."""
    folder = tmp_path_factory.mktemp("repository")
    author = ["-c", "user.name=Test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=no"]
    run("git", "init", "--bare", "--initial-branch=main", folder)
    git = ["git", "--git-dir", folder, "--work-tree", ROOT, *author]
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, "commit", "--no-verify", "--message", "The working tree", cwd=ROOT)
    return folder.as_uri()


@pytest.fixture(scope="session")
def prefix(tmp_path_factory, build, run):
    """What `cmake --install` lays out, moved elsewhere afterwards."""
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", build, "--prefix", folder / "before")
    return (folder / "before").rename(folder / "after")


@pytest.fixture
def client(tmp_path):
    return shutil.copy(ROOT / "tests" / "abi" / "client.c", tmp_path)


@pytest.fixture(scope="session")
def check_client(run):
    def check(ddp, program, **variables):
        assert run(ddp, "run", "-n", "2", program, **variables).count("passed\n") == 2

    return check


@pytest.fixture
def check_with_pkg_config(run, client, check_client, tmp_path):
    def check(prefix):
        found = {"PKG_CONFIG_PATH": prefix / "lib" / "pkgconfig"}
        flags = run("pkg-config", "--cflags", "--libs", "ddp", **found).split()
        folder = run("pkg-config", "--variable=libdir", "ddp", **found).strip()
        assert Path(folder).samefile(prefix / "lib")
        run("gcc", client, *flags, f"-Wl,-rpath,{folder}", "-o", tmp_path / "client")
        check_client(prefix / "bin" / "ddp", tmp_path / "client")

    return check
