"""The hardware and the versions that a run's figures belong to."""

import os
import platform
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from bench import peers
from bench.timings import TITLES
from bench.workshop import BenchError, Workshop, compiler, run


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


def available_memory() -> int:
    facts = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return int(facts["MemAvailable"].split()[0]) * 1024


def describe(shop: Workshop, families: Collection[str]) -> dict[str, str]:
    info = dict(line.split(None, 1) for line in run([shop.ddp, "info"]).splitlines()[:2])
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    facts = {
        "processor": f"{processor()}, {len(shop.cpus)} CPUs",
        "caches": caches(shop.cpus[0]),
        "memory": f"{memory / (1 << 30):.0f} GiB",
        "Linux": platform.release(),
        "compiler": run([*compiler(), "--version"]).splitlines()[0],
        "libddp": f"{info['version']}, kernels {info['kernels']}",
    }
    with suppress(BenchError):  # Gloo is last, and without torch it has no version
        for family in (family for family in TITLES if family in families):
            facts[TITLES[family]] = peers.version(family)
    return facts
