"""Measures libddp against Gloo, Open MPI, MPICH and the machine's limit, and prints Markdown."""

import argparse
import dataclasses
import importlib.util
import json
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from bench import (
    allreduce,
    collectives,
    costs,
    growth,
    hosts,
    jax_adapter,
    machine,
    network,
    pipeline,
    precision,
    torch_backend,
    trainer,
    training,
)
from bench.contenders import PEERS
from bench.report import Section, targets_markdown
from bench.workshop import ROOT, BenchError, Workshop, progress

PARTS = (
    "allreduce",
    "collectives",
    "hosts",
    "network",
    "scratch",
    "step",
    "drift",
    "memory",
    "precision",
    "compression",
    "torch",
    "torch-steps",
    "trainer",
    "trainer-memory",
    "pipeline",
    "jax",
    "jax-memory",
    "jax-strategies",
    "allocations",
    "traffic",
    "waiting",
    "growth",
)
PARTS_OF_PEER = {
    "probe": {"allreduce"},
    "openmpi": {"allreduce", "collectives", "hosts"},
    "mpich": {"allreduce", "collectives"},
    "gloo": {"allreduce", "hosts"},
}
TOP_UP_HELP = (
    "spent on contenders that the rounds missed at some distance between the CPUs; "
    "the collectives and hosts parts each spend a third of it"
)
SIZES = "8,64,512,4K,16K,64K,256K,1M,4M,25M,100M,256M"
BLOCKS = "64K,256K,1M,4M,16M"


def names_from(choices: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = [name for name in text.split(",") if name]
        if not set(names) <= set(choices):
            raise argparse.ArgumentTypeError(f"choose from {','.join(choices)}")
        return names

    return parse


def parse_size(word: str) -> int:
    match = re.fullmatch(r"([0-9]+)([KMG]?)", word)
    size = int(match[1]) << {"": 0, "K": 10, "M": 20, "G": 30}[match[2]] if match else 0
    if size == 0 or size % 4:
        raise argparse.ArgumentTypeError("give multiples of 4 bytes, such as 8, 4K or 25M")
    return size


def parse_sizes(text: str) -> list[int]:
    return sorted(set(map(parse_size, text.split(","))))


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError("give a whole number above 0")
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    add, default = parser.add_argument, " (default: %(default)s)"
    add("--parts", type=names_from(PARTS), default=",".join(PARTS), help="what to run" + default)
    add("--peers", type=names_from(PEERS), default=",".join(PEERS), help="against whom" + default)
    add("--sizes", type=parse_sizes, default=SIZES, help="of the allreduce" + default)
    add("--blocks", type=parse_sizes, default=BLOCKS, help="of the other collectives" + default)
    add("--large", type=parse_size, default="256M", help="buffer for the scratch part" + default)
    add("--loopback", action="store_true", help="use no network namespaces, even if allowed")
    add("--rounds", type=positive, default=2, help="of each timed part" + default)
    add("--top-up", type=float, default=100, metavar="SECONDS", help=TOP_UP_HELP + default)
    add("--steps", type=positive, default=40, help="of training" + default)
    add("--json", type=Path, help="also write every figure to this file")
    add("--build", type=Path, help="use this CMake build of libddp as it is")
    add("--tools", type=Path, default=ROOT / ".tools", help="where the MPI peers are installed")
    options = parser.parse_args()
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: the folder {options.json.parent} does not exist")
    return options


def run_part(part: str, shop: Workshop, options: argparse.Namespace) -> Section:
    with_gloo = "gloo" in options.peers
    parts: dict[str, Callable[[], Section]] = {
        "allreduce": lambda: allreduce.measure(
            shop, options.peers, options.sizes, options.rounds, options.top_up
        ),
        "collectives": lambda: collectives.measure(
            shop, options.peers, options.blocks, options.rounds, options.top_up / 3
        ),
        "hosts": lambda: hosts.measure(
            shop, options.peers, options.sizes, options.rounds, options.top_up / 3, options.loopback
        ),
        "network": lambda: network.measure_bytes(shop, options.loopback),
        "scratch": lambda: costs.measure_scratch(shop, options.large),
        "step": lambda: training.measure_step(shop, with_gloo, options.steps),
        "drift": lambda: training.measure_drift(shop),
        "memory": lambda: training.measure_memory(shop, with_gloo),
        "torch": lambda: torch_backend.measure_operations(shop),
        "torch-steps": lambda: torch_backend.measure_steps(shop, options.steps),
        "trainer": lambda: trainer.measure_steps(shop, with_gloo, options.steps),
        "trainer-memory": lambda: trainer.measure_memory(shop),
        "pipeline": lambda: pipeline.measure(shop, options.steps, options.loopback),
        "jax": lambda: jax_adapter.measure_psum(shop, options.peers),
        "jax-memory": lambda: jax_adapter.measure_memory(shop),
        "jax-strategies": lambda: jax_adapter.measure_strategies(shop),
        "precision": lambda: precision.measure_passes(shop, with_gloo),
        "compression": lambda: precision.measure_compression(shop, options.loopback),
        "allocations": lambda: costs.measure_allocations(shop),
        "traffic": lambda: costs.measure_traffic(shop),
        "waiting": lambda: costs.measure_waiting(shop),
        "growth": lambda: growth.measure_growth(shop),
    }
    progress(f"Measuring: {part}")
    return parts[part]()


def show(section: Section) -> Section:
    if section.markdown:
        print(section.markdown, end="\n\n", flush=True)
    return section


def main(options: argparse.Namespace) -> int:
    """A missed target is a result. Only a part that could not be measured is a failure."""
    peers = [peer for peer in options.peers if PARTS_OF_PEER[peer] & set(options.parts)]
    uses_torch = "gloo" in peers or bool(
        {"step", "drift", "memory", "precision", "pipeline", "torch", "torch-steps"}
        & set(options.parts)
    )
    if uses_torch and not importlib.util.find_spec("torch"):
        raise BenchError(f"{sys.executable} has no torch. Install it, or choose other --parts.")
    shop = Workshop(options.build, options.tools)
    sections = {"machine": show(machine.describe(shop, peers, uses_torch))}
    failed = []
    for part in options.parts:
        try:
            sections[part] = show(run_part(part, shop, options))
        except BenchError as error:
            progress(str(error))
            failed.append(part)
    targets = [target for section in sections.values() for target in section.targets]
    print(targets_markdown(targets))
    if failed:
        print(f"\nNot measured, because of an error: {', '.join(failed)}.")
    if options.json:
        data = {name: section.data for name, section in sections.items()}
        data["targets"] = [dataclasses.asdict(target) | {"met": target.met} for target in targets]
        data["failed"] = failed
        options.json.write_text(json.dumps(data, indent=1) + "\n")
    return 1 if failed else 0


if __name__ == "__main__":
    try:
        sys.exit(main(parse_options()))
    except BenchError as error:
        sys.exit(str(error))
