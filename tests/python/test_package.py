"""Loading the library, what the package says about it, its log and the console script."""

import ast
import inspect
import logging
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from binding_support import run_python
from shared_support import eventually

import libddp
from libddp import _ext

HEADER = (Path(__file__).parents[2] / "include" / "ddp_abi.h").read_text()


def test_the_binding_loads_every_function_of_the_header():
    code = re.sub(r"/\*.*?\*/", "", HEADER, flags=re.DOTALL)
    assert set(_ext.FUNCTIONS) == set(re.findall(r"\b(ddp_\w+)\s*\((?!\*)", code))


def test_version_info_and_paths():
    version = ".".join(re.findall(r"DDP_VERSION_[A-Z]+ = (\d+)", HEADER))
    info = libddp.info()
    assert libddp.__version__ == info.version == version
    assert {"scalar", info.kernels} <= set(info.available_kernels)
    assert info.shared_memory
    assert "shm" in info.transports
    assert os.path.realpath(libddp.library_path()) in Path("/proc/self/maps").read_text()
    assert "ddp_allreduce(" in Path(libddp.header_path()).read_text()


def test_settings(monkeypatch):
    monkeypatch.delenv("LIBDDP_TIMEOUT", raising=False)
    assert libddp.settings()["LIBDDP_TIMEOUT"][:3] == ("LIBDDP_TIMEOUT", None, "600")
    monkeypatch.setenv("LIBDDP_TIMEOUT", "soon\udcff")
    assert libddp.settings()["LIBDDP_TIMEOUT"].value == "soon\\xff"
    for call in (libddp.info, libddp.Communicator):
        with pytest.raises(libddp.SettingError, match="LIBDDP_TIMEOUT"):
            call()


def test_no_framework_is_imported():
    ended = run_python("""
        import sys
        before = set(sys.modules)
        import libddp
        libddp.world().allreduce(bytearray(1))
        print({name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
    """)
    assert ended.stdout == "{'libddp'}\n"


@pytest.mark.parametrize(
    ("absent", "statement", "extra"),
    [
        ("torch", "import libddp.torch", "torch"),
        ("jax", "import libddp.jax", "jax"),
        ("ray", "import libddp.ray", "ray"),
        ("pydantic", "from libddp.trainer import Config", "trainer"),
    ],
)
def test_a_missing_package_names_the_extra(absent, statement, extra):
    program = f"import sys; sys.modules[{absent!r}] = None; {statement}"
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ended.stderr.endswith(f"pip install '.[{extra}]'.\n")


def test_the_sources_alone_say_that_they_are_not_built():
    sources = Path(__file__).parents[2] / "bindings" / "python"
    command = [sys.executable, "-S", "-B", "-c", "import libddp"]
    ended = subprocess.run(command, cwd=sources, capture_output=True, text=True)
    assert f"ImportError: {sources.resolve() / 'libddp'} has libddp's sources" in ended.stderr
    assert "pip install ." in ended.stderr
    assert "circular" not in ended.stderr


def test_the_stub_matches_the_extension():

    stub = ast.parse((Path(libddp.__file__).parent / "_ext.pyi").read_text())
    classes = [node for node in stub.body if isinstance(node, ast.ClassDef) and node.name[0] != "_"]

    def keys_of(typed_dict):
        for node in stub.body:
            if isinstance(node, ast.ClassDef) and node.name == typed_dict.id:
                return {field.target.id for field in node.body}.union(*map(keys_of, node.bases))
        return set()

    assert len(classes) == 5
    for node in classes:
        kind = getattr(libddp, node.name)
        public = [method for method in node.body if method.name[0] != "_"]
        assert {method.name for method in public} == {name for name in dir(kind) if name[0] != "_"}
        for method in (method for method in public if callable(getattr(kind, method.name))):
            declared = method.args.posonlyargs + method.args.args + method.args.kwonlyargs
            declared += [method.args.vararg] if method.args.vararg else []
            names = [parameter.arg for parameter in declared]
            actual = list(inspect.signature(getattr(kind, method.name)).parameters)
            unpacked = keys_of(method.args.kwarg.annotation.slice) if method.args.kwarg else set()
            assert sorted([*names, *unpacked]) == sorted(actual)
            positional = len(declared) - len(method.args.kwonlyargs)
            assert names[:positional] == actual[:positional]


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        (None, "cannot be loaded"),
        ("int other;", "is not libddp"),
        ("int ddp_version(void) { return 9002; }", "is libddp 0.9.2."),
        ("int ddp_version(void) { return 2000000; }", "is libddp 2.0.0."),
        ("int ddp_version(void) { return 1999000; }", "is libddp 1.999.0 but lacks ddp_"),
    ],
)
def test_an_unfit_library_is_an_import_error(tmp_path, source, problem):
    path = tmp_path / "libddp.so.1"
    if source:
        subprocess.run(["cc", "-shared", "-xc", "-", "-o", path], input=source.encode(), check=True)
    error = run_python("import libddp", LIBDDP_LIBRARY=str(path)).stderr
    assert f"ImportError: {path} {problem}" in error
    assert f"needs libddp {libddp.__version__}" in error


def test_another_library_can_be_chosen(tmp_path):
    path = tmp_path / "copy.so"
    path.write_bytes(Path(libddp.library_path()).read_bytes())
    source = "import libddp; print(libddp.library_path(), open('/proc/self/maps').read())"
    assert run_python(source, LIBDDP_LIBRARY=str(path)).stdout.count(str(path)) > 1


def log_while_blocked():
    comm, side, records = libddp.Communicator(), libddp.Communicator(), []

    class Handler(logging.Handler):
        def emit(self, record):
            if "barrier" in record.getMessage():
                records.append((record.levelname, record.getMessage(), comm.failure()))
                side.barrier(async_op=True)

    if comm.rank == 0:
        logging.getLogger("libddp").addHandler(Handler())
    else:
        side.barrier()
    comm.barrier()
    eventually(lambda: records or comm.rank == 1)
    return records


def test_a_warning_reaches_logging_during_a_wait(run_ranks):
    records, _ = run_ranks(2, log_while_blocked, env={"LIBDDP_LATE_WARNING": 0.2}, timeout=60)
    ((level, message, failure),) = records
    assert (level, failure) == ("WARNING", None)
    assert "ank 1" in message


def test_a_warning_just_before_exit_is_not_lost():
    source = "import logging, libddp; logging.basicConfig(); libddp.world()"
    assert (
        "WARNING:libddp:LIBDDP_TYPO%s is not" in run_python(source, **{"LIBDDP_TYPO%s": "1"}).stderr
    )


def test_debug_messages_show_without_any_logging_setup():
    assert (
        "libddp debug: " in run_python("import libddp; libddp.world()", LIBDDP_LOG="debug").stderr
    )


def run_command(*command, **env):
    env = {"PATH": "/usr/bin:/bin", **env}
    options = {"text": True, "timeout": 60, "start_new_session": True}
    return subprocess.check_output(command, env=env, **options)


@pytest.mark.parametrize("interpreter", [[], ["python"]])
def test_the_command_finds_its_own_python(ddp_command, tmp_path, interpreter):
    script = tmp_path / "train.py"
    script.write_text("import os, sys, libddp; os.write(1, f'{sys.prefix}\\n'.encode())")
    output = run_command(ddp_command, "run", "-n", "2", *interpreter, script)
    assert output.splitlines() == [sys.prefix] * 2


def test_the_command_does_not_load_the_extension(ddp_command):
    assert libddp.__version__ in run_command(ddp_command, "info", LIBDDP_LIBRARY="/missing")


def test_ranks_do_not_inherit_the_signals_that_python_ignores(ddp_command):
    line = run_command(ddp_command, "run", "-n", "1", "grep", "SigIgn", "/proc/self/status")
    ignored = int(line.split()[1], 16)
    assert not any(ignored >> (number - 1) & 1 for number in (signal.SIGPIPE, signal.SIGXFSZ))
