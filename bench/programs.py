"""Compiles the contenders, and keeps each among the tools until one of its sources changes."""

from pathlib import Path

from bench import machine
from bench.workshop import C_FLAGS, NATIVE, ROOT, Workshop, compiler, digest, run

HARNESS = ("harness.c", "team.c", "distance.c", "workload.c")
HEADERS = ("bfloat16.h", "contender.h", "distance.h", "require.h", "team.h", "workload.h")


def compiled(
    shop: Workshop, name: str, start: list[str], sources: list[Path], *options: str
) -> Path:
    inputs = [*sources, *(NATIVE / header for header in HEADERS)]
    if f"-I{ROOT}/include" in options:
        inputs.append(ROOT / "include" / "ddp_abi.h")
    key = digest(machine.processor(), *start, *options, *(path.read_text() for path in inputs))
    folder = shop.install(
        f"programs/{name}-{key}", lambda to: run([*start, *sources, *options, "-o", to / name])
    )
    return folder / name


def build(shop: Workshop, source: str, *flags: str) -> Path:
    """The harness with one contender, whose source is in bench/native unless the path is whole."""
    path = NATIVE / source
    as_one_object = [*compiler(), *C_FLAGS, "-fPIC", "-r", "-nostdlib"]
    harness = compiled(shop, "harness.o", as_one_object, [NATIVE / name for name in HARNESS])
    if path.suffix == ".cpp":
        language = [*compiler("CXX"), "-std=c++17", "-O2", "-w"]
    else:
        language = [*compiler(), *C_FLAGS]
    return compiled(shop, path.stem, language, [path], str(harness), *flags)
