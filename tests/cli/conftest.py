import os
import subprocess
from pathlib import Path

import pytest
from cli_jobs import Jobs


@pytest.fixture(scope="session")
def ddp(request):
    """The installed command, or the one that DDP_TEST_COMMAND names, such as a sanitizer build."""
    return os.environ.get("DDP_TEST_COMMAND") or request.getfixturevalue("ddp_command")


@pytest.fixture(scope="session")
def ddp_binary(ddp):
    """The executable behind the console script: the parent of a rank runs it."""
    command = [ddp, "run", "-n", "1", "sh", "-c", "readlink /proc/$PPID/exe"]
    return Path(subprocess.check_output(command, text=True, timeout=60).strip())


@pytest.fixture
def jobs(ddp, tmp_path):
    started = Jobs(ddp, tmp_path)
    yield started
    started.stop_all()


@pytest.fixture(scope="session")
def preload(tmp_path_factory, pytestconfig):
    """Compiles a C file beside the tests, and gives the variables that load it into a process."""
    folder = tmp_path_factory.mktemp("preload")

    def variables(name):
        library = folder / f"{name}.so"
        if not library.exists():
            flags = ["-D_GNU_SOURCE", "-shared", "-fPIC", f"-I{pytestconfig.rootpath}/include"]
            source = Path(__file__).parent / name
            subprocess.run(["cc", *flags, source, "-o", library, "-ldl"], check=True)
        return {"LD_PRELOAD": library, "ASAN_OPTIONS": "verify_asan_link_order=0"}

    return variables
