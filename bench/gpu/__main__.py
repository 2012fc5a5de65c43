"""Measures libddp on a GPU against its peers and its targets, and prints Markdown."""

import argparse
import dataclasses
import importlib
import json
import multiprocessing
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from bench.report import Section, targets_markdown

# Each is a module of this package, with a function `measure() -> Section`, and what it compares.
PARTS = {
    "allreduce": "allreduce against NCCL called directly",
    "fused_pass": "the fused pass against a copy and torch's foreach operations",
    "training": "a training step against DistributedDataParallel with NCCL",
}


def describe_machine() -> str | None:
    import torch

    if not torch.cuda.is_available():
        return None
    name, count = torch.cuda.get_device_name(), torch.cuda.device_count()
    return f"{count} x {name}, torch {torch.__version__}, CUDA {torch.version.cuda}"


def measure(part: str) -> Section:
    section: Section = importlib.import_module(f"bench.gpu.{part}").measure()
    return section


def fresh_process() -> ProcessPoolExecutor:
    """So that no part inherits another's memory or context, and this process has none."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}. Choose among {', '.join(PARTS)}.")
    parts = options.parts or list(PARTS)

    # By name from its package: a spawned process does not load a package's __main__.
    from bench.gpu import __main__ as jobs

    with fresh_process() as process:
        machine = process.submit(jobs.describe_machine).result()
    if machine is None:
        print("torch finds no GPU, so these are not measured:", *map(PARTS.get, parts), sep="\n- ")
        return 0
    print(f"# libddp on {machine}\n", flush=True)
    sections = {}
    for part in parts:
        try:
            with fresh_process() as process:
                sections[part] = process.submit(jobs.measure, part).result()
            print(sections[part].markdown, end="\n\n", flush=True)
        except Exception:
            traceback.print_exc()
            print(f"**Failed, and so not measured:** {PARTS[part]}.\n", flush=True)
    print(targets_markdown([target for each in sections.values() for target in each.targets]))
    if options.json:
        figures = {part: dataclasses.asdict(each) for part, each in sections.items()}
        options.json.write_text(json.dumps({"machine": machine, **figures}, indent=1))
    return len(sections) != len(parts)


if __name__ == "__main__":
    sys.exit(main())
