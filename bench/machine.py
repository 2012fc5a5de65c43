"""The hardware and the versions that a run's figures belong to."""

import importlib.metadata
import os
import platform
import shlex
from collections.abc import Collection
from pathlib import Path

from bench.report import Section, table
from bench.workshop import MPI_WHEELS, Workshop, run


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    facts = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    if "model name" not in facts:
        return platform.machine()
    return f"{facts['model name']} (family {facts.get('cpu family')}, model {facts.get('model')})"


def caches(cpu: int) -> str:
    return ", ".join(
        f"L{(cache / 'level').read_text().strip()} {(cache / 'size').read_text().strip()}"
        for cache in sorted(Path(f"/sys/devices/system/cpu/cpu{cpu}/cache").glob("index*"))
        if (cache / "size").exists() and (cache / "type").read_text().strip() != "Instruction"
    )


def describe(shop: Workshop, peers: Collection[str], uses_torch: bool) -> Section:
    info = dict(line.split(None, 1) for line in run([shop.ddp, "info"]).splitlines()[:2])
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    compiler = shlex.split(os.environ.get("CC", "cc"))
    facts = {
        "processor": f"{processor()}, {len(shop.cpus)} CPUs",
        "caches": caches(shop.cpus[0]),
        "memory": f"{memory / (1 << 30):.0f} GiB",
        "load at the start": f"{os.getloadavg()[0]:.2f}",
        "Linux": platform.release(),
        "compiler": run([*compiler, "--version"]).splitlines()[0],
        "libddp": f"{info['version']}, kernels {info['kernels']}",
    }
    facts |= {name: version for name, version in MPI_WHEELS.items() if name in peers}
    if uses_torch:
        facts["torch"] = importlib.metadata.version("torch")
    return Section("## Machine\n\n" + table(["what", "which"], list(facts.items())), facts)
