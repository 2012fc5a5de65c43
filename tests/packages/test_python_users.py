"""Each way in which pip installs libddp gives a package that works away from the checkout."""

import ast
import os
import re
import shutil
import subprocess
import sys
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from source_tree import ROOT

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def dist(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(ROOT / "scripts" / "build-wheel", "--no-kernels", folder)
    return folder


@pytest.fixture(scope="module")
def wheel(dist):
    (only,) = dist.glob("*.whl")
    return only


def newest_python():
    """Not the one that built the wheel, if this machine has a later one."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for minor in range(20, sys.version_info.minor, -1):
        name = f"python3.{minor}"
        for python in filter(
            None, [*pyenv.glob(f"versions/*[0-9]/bin/{name}"), shutil.which(name)]
        ):
            if not subprocess.run(
                [python, "-c", "import ssl, venv"], capture_output=True
            ).returncode:
                return python
    return sys.executable


@pytest.fixture
def install_and_train(run, tmp_path):
    def check(requirement, python=sys.executable):
        venv = tmp_path / "venv"
        run(python, "-m", "venv", "--without-pip", venv)
        pip = [sys.executable, "-m", "pip", "--python", venv / "bin" / "python"]
        run(*pip, "install", "--no-cache-dir", "--no-compile", requirement)
        example = shutil.copy(ROOT / "examples" / "line.py", tmp_path)
        output = run(venv / "bin" / "ddp", "run", "-n", "2", example)
        assert "slope 3.000, intercept -1.000 (ranks: 2)\n" in output
        library = run(venv / "bin" / "python", "-c", "import libddp; print(libddp.library_path())")
        assert Path(library.strip()).is_relative_to(venv)
        return Path(library.strip()).parent.parent

    return check


def test_the_wheel_is_for_manylinux_and_every_supported_python(run, wheel):
    assert re.fullmatch(r"libddp-[\d.]+-cp311-abi3-.*manylinux_2_\d+_\w+\.whl", wheel.name)
    report = " ".join(run(sys.executable, "-m", "auditwheel", "show", wheel).split())
    assert 'consistent with the following platform tag: "manylinux_' in report


def test_the_wheel_has_the_header_types_and_extras(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = archive.read(next(name for name in names if name.endswith("/METADATA"))).decode()
    for name in ("include/ddp_abi.h", "py.typed", "_ext.pyi"):
        assert f"libddp/{name}" in names
    assert not [name for name in names if name.endswith((".a", ".c")) or ".libs/lib" in name]
    adapters = {path.name for path in (ROOT / "adapters").iterdir()}
    assert {f"libddp/{adapter}/__init__.py" for adapter in adapters} <= set(names)
    assert {"ucx", *adapters} <= set(re.findall(r"^Provides-Extra: (.*)", metadata, re.MULTILINE))
    assert all("extra ==" in each for each in re.findall(r"^Requires-Dist: .*", metadata, re.M))


JAX_PARTS = {"jax", "ml_dtypes", "optax"}


def packages_imported_in(archive, folders):
    found = set()
    for name in archive.namelist():
        if name.startswith(folders) and name.endswith(".py"):
            for node in ast.walk(ast.parse(archive.read(name))):
                if isinstance(node, ast.Import):
                    found |= {alias.name for alias in node.names}
                elif isinstance(node, ast.ImportFrom) and not node.level:
                    found.add(node.module)
    return {name.split(".")[0].lower() for name in found} - sys.stdlib_module_names - {"libddp"}


@pytest.mark.parametrize(
    ("extra", "folders", "left_out"),
    [
        ("trainer", ("libddp/trainer/", "libddp/_launch/"), JAX_PARTS),
        ("ray", ("libddp/ray/", "libddp/trainer/"), {*JAX_PARTS, "torch"}),
    ],
)
def test_an_extra_brings_what_its_package_imports(wheel, extra, folders, left_out):
    """`left_out` are the frameworks that it imports only for those who use them."""
    with zipfile.ZipFile(wheel) as archive:
        (name,) = [name for name in archive.namelist() if name.endswith("/METADATA")]
        lines = message_from_bytes(archive.read(name)).get_all("Requires-Dist")
        imported = packages_imported_in(archive, folders) - {"pydantic_core"}
    needs = [need for need in map(Requirement, lines) if need.marker.evaluate({"extra": extra})]
    brought = {need.name.lower().replace("-", ".").split(".")[0] for need in needs}
    assert "pydantic" in imported
    assert imported - left_out <= brought
    assert not brought & left_out


def test_the_wheel_installs_and_serves_c_too(wheel, install_and_train, check_with_pkg_config):
    check_with_pkg_config(install_and_train(wheel, newest_python()))


def test_the_sdist_installs(dist, install_and_train):
    (sdist,) = dist.glob("*.tar.gz")
    install_and_train(sdist)


def test_a_git_url_installs(git_url, install_and_train):
    install_and_train(f"git+{git_url}")


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_another_system_is_refused_before_anything_is_built(run, platform, tmp_path):
    source = f"""if True:
        import sys, sysconfig
        import scikit_build_core.build as backend, scikit_build_core.builder.get_requires
        sysconfig.get_config_vars()
        sys.platform = {platform!r}
        assert backend.get_requires_for_build_wheel() == []
        backend.prepare_metadata_for_build_wheel({str(tmp_path)!r})
    """
    assert "libddp needs Linux." in run(sys.executable, "-c", source, cwd=ROOT, fails=True)
