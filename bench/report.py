"""Results as Markdown and as data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

KIB, MIB = 1 << 10, 1 << 20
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


@dataclass
class Section:
    """What one part of the benchmark found."""

    markdown: str
    data: object
    targets: list[Target] = field(default_factory=list)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * width for width in widths]
    return "\n".join(
        "| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in (header, rule, *rows)
    )


def number(value: float | None) -> str:
    """Three significant digits or more, without an exponent."""
    if value is None:
        return "-"
    digits = 0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2 if abs(value) >= 1 else 3
    return f"{value:.{digits}f}"


def size_name(size: int) -> str:
    for unit, name in ((MIB, "MiB"), (KIB, "KiB")):
        if size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size} B"


def targets_markdown(targets: Sequence[Target]) -> str:
    rows = [
        [
            target.case,
            "-" if target.value is None else number(target.value) + target.unit,
            f"{target.relation} {round(target.bound, 2):g}{target.unit}",
            VERDICTS[target.met],
        ]
        for target in targets
    ]
    verdicts = [target.met for target in targets]
    summary = "{} met, {} missed, {} not measured.".format(*map(verdicts.count, VERDICTS))
    return f"## Targets\n\n{summary}\n\n" + table(["case", "measured", "target", "verdict"], rows)
