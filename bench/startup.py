"""What libddp and its peers cost besides their calls: the time to start, and peak memory."""

import statistics
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict

from bench.contenders import Contender, Layout, gather
from bench.job import Job, Refusal, WrongResult
from bench.network import two_hosts
from bench.report import MIB, Lead, Section, number, size_name, table
from bench.tables import problems_markdown
from bench.timings import PRIVATE, TITLES, Case, Problem
from bench.workshop import BenchError, Workshop

Figures = dict[str, dict[str, float]]  # by column and family

WATCHED = ("allreduce", "reduce_scatter", "allgather", "alltoall")
SECONDS_PER_MIB = 0.4  # that the whole of the part footprint takes, roughly
NAMES = {"libddp": "libddp", **TITLES}


def entrants(
    shop: Workshop, peers: Collection[str], layout: Layout, problems: list[Problem]
) -> list[Contender]:
    field, absent = gather(shop, [peer for peer in peers if peer in TITLES], layout)
    found = (Problem(peer, "installing", reason) for peer, reason in absent.items())
    problems += [problem for problem in found if problem not in problems]
    return [each for each in field if each.family in TITLES or each.name == PRIVATE]


def leads(what: str, figures: Figures, unit: str) -> Iterator[Lead]:
    for column, of in figures.items():
        first = min(of, key=of.__getitem__, default="libddp")
        if first != "libddp" and "libddp" in of:
            yield Lead(f"{what}: {column}", TITLES[first], of[first], of["libddp"], None, unit)


def section(text: str, what: str, figures: Figures, unit: str, problems: list[Problem]) -> Section:
    rows = [
        [title, *(number(column.get(family)) for column in figures.values())]
        for family, title in NAMES.items()
        if any(family in column for column in figures.values())
    ]
    return Section(
        "\n\n".join([text, table(["library", *figures], rows), *problems_markdown(problems)]),
        {"figures": figures, "problems": [asdict(problem) for problem in problems]},
        leads=list(leads(what, figures, unit)),
        faults=[each.reason for each in problems if each.contender.startswith("libddp")],
    )


def time_starts(
    shop: Workshop,
    fields: Mapping[str, tuple[int, list[Contender]]],
    rounds: int,
    seconds: float,
    problems: list[Problem],
) -> Figures:
    """After the first round, a start is repeated if it is short against the time that is left."""
    deadline = time.monotonic() + seconds
    found: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for played in range(rounds):
        for place, (ranks, field) in fields.items():
            for contender in field:
                earlier = found.setdefault((place, contender.family), [])
                if played and not (earlier and earlier[-1][0] * 8 < deadline - time.monotonic()):
                    continue
                try:
                    with Job(contender, ranks, shop.cpu_pair) as job:
                        earlier.append((job.seconds_to_start, job.seconds_to_join))
                except BenchError as error:
                    problems.append(Problem(contender.name, f"starting {place}", str(error)))
    figures: Figures = {}
    for (place, family), samples in found.items():
        for column, values in zip(("whole", "joining"), zip(*samples, strict=True), strict=False):
            figures.setdefault(f"{place}, {column}", {})[family] = 1e3 * statistics.median(values)
    return figures


def measure_startup(
    shop: Workshop, peers: Collection[str], rounds: int, loopback: bool, seconds: float
) -> Section:
    problems: list[Problem] = []
    with two_hosts(loopback) as network:
        layouts = {"2 ranks": Layout(2), "8 ranks": Layout(8), "2 hosts": Layout(2, network)}
        fields = {}
        for place, layout in layouts.items():
            firsts: dict[str, Contender] = {}
            for contender in entrants(shop, peers, layout, problems):
                firsts.setdefault(contender.family, contender)
            fields[place] = layout.ranks, list(firsts.values())
        figures = time_starts(shop, fields, rounds, seconds, problems)
    text = (
        "## Start-up\n\n"
        "Milliseconds on 2 CPUs until every rank has the result of a first allreduce, with each\n"
        "library's defaults. **Whole** counts from the launcher's start, and for Gloo includes\n"
        "`import torch`. **Joining** counts from when all ranks are running."
    )
    return section(text, "start-up", figures, "ms", problems)


def measure_footprint(shop: Workshop, peers: Collection[str], size: int, seconds: float) -> Section:
    while size > 16 * MIB and size / MIB * SECONDS_PER_MIB > seconds:
        size //= 2
    problems: list[Problem] = []
    figures: Figures = {collective: {} for collective in WATCHED}
    for contender in entrants(shop, peers, Layout(), problems):
        what = "starting"
        try:
            with Job(contender, 2, shop.cpu_pair) as job:
                for collective in WATCHED[:1] if contender.only_allreduce else WATCHED:
                    what = (case := Case(collective, "float32", size)).title
                    peak = job.time(case, 0, 120).peak_bytes / MIB
                    of = figures[collective]
                    of[contender.family] = min(of.get(contender.family, peak), peak)
        except Refusal:
            continue  # a set-up for another type
        except BenchError as error:
            is_wrong = isinstance(error, WrongResult)
            problems.append(Problem(contender.name, what, str(error), is_wrong))
    text = (
        "## Peak memory\n\n"
        f"MiB by which the larger of 2 ranks' resident memory has grown at its peak, besides its\n"
        f"private buffers, in collectives of {size_name(size)}. That includes joining, what it "
        "maps of the other rank,\nand what it kept from the columns to the left. Each peer counts "
        "with its leanest set-up."
    )
    return section(text, "peak memory", figures, "MiB", problems)
