"""A comparison's timings as Markdown, and the points at which a peer is ahead."""

import statistics
from collections.abc import Iterator, Sequence

from bench import goals
from bench.comparison import SETTINGS
from bench.report import Lead, Section, literal, number, size_name, table
from bench.timings import (
    BUCKETS,
    COLLECTIVES,
    DTYPES,
    PRIVATE,
    RIVALS,
    SHARED,
    TITLES,
    Case,
    Heat,
    Problem,
    Survey,
    Time,
    family_of,
)

COLUMNS = {
    PRIVATE: "private",
    SHARED: "shared",
    BUCKETS: "bucket step",
    "probe in-place": "probe",
    "probe staged": "staged probe",
    "probe socket": "socket probe",
    **TITLES,
}


def time_cell(time: Time | None) -> str:
    return "~" * (not time.is_comparable) + number(time.microseconds) if time else "-"


def ratio_cell(heat: Heat | None) -> str:
    if not heat or not (peer := heat.best(*RIVALS)):
        return "-"

    def against(kind: str) -> str:
        if not (own := heat.best(kind)):
            return "-"
        ratio = peer.microseconds / own.microseconds
        text = "~" * (not (own.is_comparable and peer.is_comparable)) + number(ratio)
        return f"**{text}**" if ratio < 1 else text

    return f"{against(PRIVATE)} / {against(SHARED)}"


def own_times_cell(heat: Heat | None) -> str:
    return " / ".join(time_cell(heat.best(kind)) for kind in (PRIVATE, SHARED)) if heat else "-"


def allreduce_table(heats: dict[Case, Heat]) -> str:
    columns = [name for name in COLUMNS if any(heat.best(name) for heat in heats.values())]
    usual = statistics.mode(heat.distance() for heat in heats.values())
    rows = [
        [
            size_name(case.size) + f" ({heat.distance()})" * (heat.distance() != usual),
            *(time_cell(heat.best(name)) for name in columns),
            ratio_cell(heat),
        ]
        for case, heat in sorted(heats.items())
    ]
    return table(["size", *(COLUMNS[name] for name in columns), "speed-up"], rows)


def matrix(heats: dict[Case, Heat], dtype: str, has_peers: bool) -> str:
    sizes = sorted({case.size for case in heats})
    cell = ratio_cell if has_peers else own_times_cell
    rows = [
        [name, *(cell(heats.get(Case(name, dtype, size))) for size in sizes)]
        for name in COLLECTIVES
        if any(case.collective == name for case in heats)
    ]
    return table(["collective", *map(size_name, sizes)], rows)


def tables(survey: Survey, folds: bool) -> Iterator[str]:
    """Where there are many, all but the first are folded."""
    has_peers = any(heat.best(*RIVALS) for heat in survey.heats.values())
    found = {}
    for is_allreduce in (True, False):
        for dtype in DTYPES:
            heats = {
                case: heat
                for case, heat in survey.heats.items()
                if case.dtype == dtype and (case.collective == "allreduce") == is_allreduce
            }
            if heats and is_allreduce:
                found[f"Allreduce of {dtype}, in microseconds"] = allreduce_table(heats)
            elif heats:
                what = "Speed-up over the fastest peer" if has_peers else "Microseconds"
                title = f"{what} in {dtype}, with private / shared buffers"
                found[title] = matrix(heats, dtype, has_peers)
    for index, (title, text) in enumerate(found.items()):
        if folds and index:
            yield f"<details><summary>{title}</summary>\n\n{text}\n\n</details>"
        else:
            yield f"{title}:\n\n{text}"


def problems_markdown(problems: Sequence[Problem]) -> list[str]:
    rows = [[each.contender, each.what, literal(each.reason)] for each in problems]
    return ["What did not work:", table(["who", "in what", "why"], rows)] if rows else []


def leads(part: str, survey: Survey) -> Iterator[Lead]:
    for case, heat in survey.heats.items():
        peer, private, shared = heat.best(*RIVALS), heat.best(PRIVATE), heat.best(SHARED)
        own = [time for time in (private, shared) if time]
        if peer and any(peer.microseconds < time.microseconds for time in own):
            family, setup = family_of(peer.contender), peer.contender.split()[1]
            is_comparable = all(time.is_comparable for time in (peer, *own))
            yield Lead(
                f"{part}: {case.title}" + " (~)" * (not is_comparable),
                f"{TITLES[family]}, {setup}",
                peer.microseconds,
                private.microseconds if private else None,
                shared.microseconds if shared else None,
                "µs",
            )


def section(part: str, survey: Survey) -> Section:
    setting = SETTINGS[part]
    introduction = f"{survey.place}."
    if survey.unmeasured:
        count = len(survey.heats)
        total = count + len(survey.unmeasured)
        introduction += f" The time and memory allowed {count} of {total} cases."
    paragraphs = [
        f"## {setting.title}",
        introduction,
        *tables(survey, folds=part != "allreduce"),
        *problems_markdown(survey.problems),
    ]
    faults = [
        f"{problem.contender}, {problem.what}: {problem.reason}"
        for problem in survey.problems
        if family_of(problem.contender) == "libddp"
    ]
    return Section(
        "\n\n".join(paragraphs),
        survey.to_json(),
        list(goals.targets(part, survey)),
        list(leads(part, survey)),
        faults,
    )
