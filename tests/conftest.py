"""Fixtures that all Python tests share."""

import json
import os
import pickle
import re
import signal
import subprocess
import sys
import sysconfig
import uuid
from pathlib import Path

import pytest
from shared_support import free_port

RANK_SERVER = Path(__file__).parent / "python" / "rank_server.py"
IMPORTS_TORCH = re.compile(r"^\s*(import|from) (libddp\.)?torch\b", re.MULTILINE)
# Optimizers import torch._dynamo on first use, which takes as long as torch itself.
TORCH_MODULES = ("numpy", "torch", "torch._dynamo")

# Unbuffered, a print is several writes, and the lines of ranks that share a pipe would mix.
os.environ.pop("PYTHONUNBUFFERED", None)


class RankServers:
    """One fork server for each list of modules and their folders, started on first use."""

    def __init__(self):
        self.running = {}

    def run(self, preload, folders, request):
        key = preload, folders
        if key not in self.running:
            path = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))
            self.running[key] = subprocess.Popen(
                [sys.executable, "-P", RANK_SERVER, *preload],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": path},
                start_new_session=True,
                text=True,
            )
        server = self.running[key]
        try:
            print(json.dumps(request), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())
        except BaseException:
            self.stop(key)
            raise

    def stop(self, key):
        # At the end of its input the server kills the ranks that it still has.
        self.running.pop(key).communicate()


def rank_environments(size, overrides):
    job = {
        **os.environ,
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": size,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
        "LIBDDP_JOB": uuid.uuid4().hex,
        "OMP_NUM_THREADS": 1,
    }
    ranks = [{**job, "RANK": rank, "LOCAL_RANK": rank, **overrides} for rank in range(size)]
    return [{name: str(text) for name, text in rank.items() if text is not None} for rank in ranks]


def describe_end(code):
    if code is None:
        return "was still running and was stopped"
    return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"


@pytest.fixture(scope="session")
def run_ranks(tmp_path_factory):
    """Runs a module-level function on real processes; returns each rank's result.

    `env` adds variables, or removes those set to None. Ranks listed in `killed` must end by a
    signal, and give None. Arguments and results are pickled. The modules in `preload` are imported
    once for all such calls, and are looked for in `folders` first.
    """
    servers = RankServers()

    def run(size, function, *args, env=None, timeout=120, killed=(), preload=None, folders=()):
        __tracebackhide__ = True
        folder = tmp_path_factory.mktemp("ranks")
        (folder / "call").write_bytes(pickle.dumps((function, args)))
        source = Path(sys.modules[function.__module__].__file__)
        if preload is None:
            preload = TORCH_MODULES if IMPORTS_TORCH.search(source.read_text()) else ("numpy",)
        codes = servers.run(
            preload,
            folders,
            {
                "folder": str(folder),
                "module": function.__module__,
                "source": str(source),
                "path": [*folders, *sys.path],
                "cwd": os.getcwd(),
                "environments": rank_environments(size, env or {}),
                "timeout": timeout,
                "killed": list(killed),
            },
        )
        results, failures = [], []
        for rank, code in enumerate(codes):
            output = (folder / f"{rank}.log").read_text(errors="replace")
            result = folder / f"{rank}.result"
            if rank in killed and code is not None and code < 0:
                results.append(None)
            elif rank not in killed and code == 0 and result.exists():
                results.append(pickle.loads(result.read_bytes()))
                result.unlink()
            else:
                failures.append(f"---- rank {rank} {describe_end(code)} ----\n{output}")
                continue
            if output:
                print(f"---- rank {rank} ----\n{output}")
        if failures:
            pytest.fail("\n".join(failures), pytrace=False)
        return results

    yield run
    for key in list(servers.running):
        servers.stop(key)


@pytest.fixture(scope="session")
def ddp_command():
    """The path of the `ddp` that was installed with the package."""
    path = Path(sysconfig.get_path("scripts")) / "ddp"
    assert path.exists(), f"{path} is missing. Run `pip install .` first."
    return str(path)
