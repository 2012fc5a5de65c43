"""Results as Markdown and as data."""

import html
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

KIB, MIB = 1 << 10, 1 << 20
WIDEST = 60  # that a column is padded to
VERDICTS = {True: "met", False: "**missed**", None: "not measured"}


@dataclass(frozen=True)
class Target:
    case: str
    value: float | None  # None: not measured
    relation: Literal["at least", "at most", "under"]
    bound: float
    unit: str = "x"

    @property
    def met(self) -> bool | None:
        if self.value is None:
            return None
        if self.relation == "at least":
            return self.value >= self.bound
        return self.value <= self.bound if self.relation == "at most" else self.value < self.bound


@dataclass(frozen=True)
class Lead:
    """A point at which a peer needs less than libddp, with one kind of buffer at least."""

    case: str
    peer: str
    theirs: float
    private: float | None
    shared: float | None
    unit: str

    @property
    def margin(self) -> float:
        return max(self.private or 0, self.shared or 0) / max(self.theirs, 1e-9)


@dataclass
class Section:
    """What one part of the benchmark found."""

    markdown: str
    data: object
    targets: list[Target] = field(default_factory=list)
    leads: list[Lead] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # where libddp itself failed or was wrong


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [min(max(3, *map(len, column)), WIDEST) for column in zip(header, *rows, strict=True)]
    rule = ["-" * width for width in widths]
    return "\n".join(
        "| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in (header, rule, *rows)
    )


def literal(text: str, most: int = 500) -> str:
    """A program's output, for a cell of a table. Of a long one, both ends."""
    line = " ".join(text.split())
    if len(line) > most:
        line = f"{line[: most // 2]} ... {line[-most // 2 :]}"
    return re.sub(r"[\\`*_|\[\]~$]", r"\\\g<0>", html.escape(line, quote=False))


def number(value: float | None) -> str:
    """Three significant digits or more, without an exponent."""
    if value is None:
        return "-"
    digits = 0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2 if abs(value) >= 1 else 3
    return f"{value:.{digits}f}"


def size_name(size: int) -> str:
    for unit, name in ((1024 * MIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size} B"


def targets_table(targets: Sequence[Target]) -> str:
    rows = [
        [
            target.case,
            "-" if target.value is None else number(target.value) + target.unit,
            f"{target.relation} {round(target.bound, 2):g}{target.unit}",
            VERDICTS[target.met],
        ]
        for target in targets
    ]
    return table(["case", "measured", "target", "verdict"], rows) if rows else ""


def targets_markdown(targets: Sequence[Target]) -> str:
    verdicts = [target.met for target in targets]
    summary = "{} met, {} missed, {} not measured.".format(*map(verdicts.count, VERDICTS))
    return f"## Targets\n\n{summary}\n\n{targets_table(targets)}".strip()


def leads_markdown(leads: Sequence[Lead], most: int | None = None) -> str:
    heading = "## Where a peer is ahead\n\n"
    if not leads:
        return heading + "At no point that was measured."

    def cell(lead: Lead, own: float | None) -> str:
        ratio = f" ({number(own / lead.theirs)}x)" if own and lead.theirs > 0 else ""
        return number(own) + ratio

    rows = [
        [
            *(lead.case, lead.peer, f"{number(lead.theirs)} {lead.unit}"),
            *(cell(lead, own) for own in (lead.private, lead.shared)),
        ]
        for lead in sorted(leads, key=lambda lead: -lead.margin)[:most]
    ]
    of_both = sum(all(own > x.theirs for own in (x.private, x.shared) if own) for x in leads)
    summary = f"Points at which a peer is ahead: {len(leads)}. At {of_both} of them no kind of "
    summary += "buffer helps."
    if len(rows) < len(leads):
        summary += f" These are the {len(rows)} widest, and a run's report lists all."
    header = ["case", "fastest peer", "its figure", "libddp, private", "shared"]
    return f"{heading}{summary}\n\n{table(header, rows)}"
