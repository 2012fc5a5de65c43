"""Measures libddp against its peers and the machine's limit, and writes tables and plots."""

import argparse
import math
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from bench import (
    budget,
    comparison,
    costs,
    data,
    growth,
    jax_adapter,
    machine,
    manual,
    network,
    pipeline,
    plots,
    precision,
    projection,
    servers,
    startup,
    tables,
    torch_backend,
    torch_strategies,
    trainer,
    training,
)
from bench.contenders import PEERS, Layout, gather
from bench.report import Section
from bench.results import Results
from bench.timings import COLLECTIVES, DTYPES
from bench.workshop import ROOT, BenchError, Workshop, progress

PARTS = (
    *comparison.SETTINGS,
    "startup",
    "footprint",
    "network",
    "scratch",
    "step",
    "drift",
    "memory",
    "precision",
    "compression",
    "servers",
    "torch",
    "torch-steps",
    "torch-strategies",
    "torch-strategies-memory",
    "trainer",
    "trainer-memory",
    "data",
    "pipeline",
    "jax",
    "jax-memory",
    "jax-strategies",
    "allocations",
    "traffic",
    "waiting",
    "growth",
    "projection",
)
WITH_PEERS = (*comparison.SETTINGS, "startup", "footprint", "step", "memory")
BUDGET_HELP = "for all the parts, after the installs: it drops rounds, then sizes (default: none)"
JSON_HELP = "the results, to which a run adds; the report and plots go beside it"
PARTS_HELP = (
    f"what to run: any of {', '.join(PARTS)}; peers, for those that compare with peers "
    f"({', '.join(WITH_PEERS)}); or none, to write the report again (default: all)"
)


def names_from(choices: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = [name for name in text.split(",") if name]
        if not set(names) <= set(choices):
            raise argparse.ArgumentTypeError(f"choose from {','.join(choices)}")
        return names

    return parse


def parse_parts(text: str) -> list[str]:
    groups = {"peers": WITH_PEERS, "none": ()}
    names = names_from((*PARTS, *groups))(text)
    return list(dict.fromkeys(part for name in names for part in groups.get(name, [name])))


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
    add("--parts", type=parse_parts, default=",".join(PARTS), help=PARTS_HELP)
    add("--budget", type=positive, default=math.inf, metavar="SECONDS", help=BUDGET_HELP)
    add("--peers", type=names_from(PEERS), default=",".join(PEERS), help="against whom" + default)
    add("--sizes", type=parse_sizes, help="such as 8,4K,25M (default: from 8 B to 1 GiB)")
    add("--collectives", type=names_from(COLLECTIVES), default=COLLECTIVES, help="(default: all)")
    add("--dtypes", type=names_from(DTYPES), default=",".join(DTYPES), help=default)
    add("--large", type=parse_size, default="256M", help="for scratch and footprint" + default)
    add("--loopback", action="store_true", help="use no network namespaces, even if allowed")
    add("--rounds", type=positive, default=2, help="of each timed part" + default)
    add("--steps", type=positive, default=40, help="of training" + default)
    add("--json", type=Path, default=ROOT / "build/results/bench.json", help=JSON_HELP + default)
    add("--merge", type=Path, nargs="+", default=[], metavar="JSON", help="add other runs' results")
    add("--docs", action="store_true", help="write the results into the pages of docs/")
    add("--prepare", action="store_true", help="only install the peers and build the programs")
    add("--build", type=Path, help="use this CMake build of libddp as it is")
    add(
        "--tools",
        type=Path,
        default=ROOT / ".tools",
        help="where the peers are installed and built",
    )
    options = parser.parse_args()
    if options.json.suffix != ".json":
        parser.error("--json: the name must end in .json")
    return options


def compare(part: str, shop: Workshop, options: argparse.Namespace, seconds: float) -> Section:
    choice = comparison.Choice(
        peers=options.peers,
        collectives=options.collectives,
        dtypes=options.dtypes,
        sizes=options.sizes,
        rounds=options.rounds,
        loopback=options.loopback,
    )
    return tables.section(part, comparison.measure(shop, part, choice, seconds))


def run_part(part: str, shop: Workshop, options: argparse.Namespace, seconds: float) -> Section:
    with_gloo = "gloo" in options.peers
    parts: dict[str, Callable[[], Section]] = {
        **dict.fromkeys(comparison.SETTINGS, lambda: compare(part, shop, options, seconds)),
        "startup": lambda: startup.measure_startup(
            shop, options.peers, 2 * options.rounds + 1, options.loopback, seconds
        ),
        "footprint": lambda: startup.measure_footprint(shop, options.peers, options.large, seconds),
        "network": lambda: network.measure_bytes(shop, options.loopback),
        "scratch": lambda: costs.measure_scratch(shop, options.large),
        "step": lambda: training.measure_step(shop, with_gloo, options.steps, seconds),
        "drift": lambda: training.measure_drift(shop),
        "memory": lambda: training.measure_memory(shop, with_gloo),
        "torch": lambda: torch_backend.measure_operations(shop),
        "torch-steps": lambda: torch_backend.measure_steps(shop, options.steps),
        "torch-strategies": lambda: torch_strategies.measure_time(shop, options.steps),
        "torch-strategies-memory": lambda: torch_strategies.measure_memory(shop),
        "trainer": lambda: trainer.measure_steps(shop, with_gloo, options.steps),
        "trainer-memory": lambda: trainer.measure_memory(shop),
        "data": lambda: data.measure(shop, options.rounds),
        "pipeline": lambda: pipeline.measure(shop, options.steps, options.loopback),
        "jax": lambda: jax_adapter.measure_psum(shop, options.peers),
        "jax-memory": lambda: jax_adapter.measure_memory(shop),
        "jax-strategies": lambda: jax_adapter.measure_strategies(shop),
        "precision": lambda: precision.measure_passes(shop, with_gloo),
        "compression": lambda: precision.measure_compression(shop, options.loopback),
        "servers": lambda: servers.measure(shop, options.loopback),
        "allocations": lambda: costs.measure_allocations(shop),
        "traffic": lambda: costs.measure_traffic(shop),
        "waiting": lambda: costs.measure_waiting(shop),
        "growth": lambda: growth.measure_growth(shop),
        "projection": lambda: projection.measure(shop),
    }
    progress(f"Measuring: {part}")
    return parts[part]()


def prepare(shop: Workshop, options: argparse.Namespace) -> None:
    """Installs and builds before the budget starts."""
    if {*comparison.SETTINGS, "startup", "footprint"} & set(options.parts):
        _, absent = gather(shop, options.peers, Layout())
        if options.prepare and absent:
            raise BenchError(f"These did not install: {', '.join(absent)}.")


def measure(options: argparse.Namespace, kept: Results) -> Results:
    """Adds each part to the kept results as soon as it ends, and returns those of this run."""
    shop = Workshop(options.build, options.tools)
    facts = machine.describe(shop, options.peers)
    kept.check_machine(facts)
    prepare(shop, options)
    found = Results(facts)
    if options.prepare:
        return found
    print(found.machine_markdown(), end="\n\n", flush=True)
    for part, seconds in budget.shares(options.parts, options.budget):
        start = time.monotonic()
        run = {"part": part, "started": time.strftime("%F %T"), "load": f"{os.getloadavg()[0]:.2f}"}
        latest = Results(facts, runs=[run])
        try:
            if seconds <= 0:
                raise BenchError("The parts before it used up the --budget.")
            latest.sections[part] = run_part(part, shop, options, seconds)
        except BenchError as error:
            progress(str(error))
            latest.failed[part] = str(error)
        else:
            print(latest.sections[part].markdown, end="\n\n", flush=True)
        run["seconds"] = f"{time.monotonic() - start:.0f}"
        found.update(latest)
        kept.update(latest)
        kept.save(options.json)
    print(found.verdicts_markdown())
    return found


def main(options: argparse.Namespace) -> int:
    """A missed target or a failing peer is a result. An unmeasured part or a fault is a failure."""
    kept = Results.load(options.json) if options.json.exists() else Results()
    for path in options.merge:
        kept.update(Results.load(path))
    options.json.parent.mkdir(parents=True, exist_ok=True)
    found = measure(options, kept) if options.parts else Results()
    if options.prepare:
        return 0
    if not kept.sections and not kept.failed:
        raise BenchError(f"{options.json} has no results yet. Name some --parts, or --merge.")
    kept.save(options.json)
    report = options.json.with_suffix(".md")
    report.write_text(kept.markdown())
    plots.write(kept, lambda name: report.with_name(f"{report.stem}-{name}.svg"))
    if options.docs:
        for page in sorted((ROOT / "docs").glob("*.md")):
            manual.write(kept, page)
    progress(f"All results so far are in {report}, with the JSON and the plots beside it.")
    faults = [fault for section in found.sections.values() for fault in section.faults]
    for fault in faults:
        progress(f"libddp failed: {fault}")
    return 1 if found.failed or faults else 0


if __name__ == "__main__":
    try:
        sys.exit(main(parse_options()))
    except BenchError as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"{error.filename or 'bench/run'}: {error.strerror}.")
