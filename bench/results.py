"""What runs have found: kept as JSON, merged, and written as a report."""

import json
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from bench import tables
from bench.comparison import SETTINGS
from bench.report import Lead, Section, Target, leads_markdown, literal, table, targets_markdown
from bench.timings import Survey
from bench.workshop import BenchError

FORMAT = 1


def section_from_json(part: str, data: Any) -> Section:
    if part in SETTINGS:
        return tables.section(part, Survey.from_json(data["data"]))
    targets = [Target(**target) for target in data["targets"]]
    leads = [Lead(**lead) for lead in data["leads"]]
    return Section(data["markdown"], data["data"], targets, leads, data["faults"])


@dataclass
class Results:
    machine: dict[str, str] = field(default_factory=dict)
    sections: dict[str, Section] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)  # why a part has no section
    runs: list[dict[str, str]] = field(default_factory=list)  # when each part ran, and how long

    def survey(self, part: str) -> Survey:
        return Survey.from_json(self.sections[part].data) if part in self.sections else Survey()

    def check_machine(self, other: dict[str, str]) -> None:
        if self.machine and other and self.machine["processor"] != other["processor"]:
            raise BenchError(
                f"Results from {self.machine['processor']} and from {other['processor']} cannot "
                "be merged. Keep them in separate files, with --json."
            )

    def update(self, later: Self) -> None:
        """A later part replaces an earlier one, and a comparison does so case by case."""
        self.check_machine(later.machine)
        self.machine |= later.machine
        for part, section in later.sections.items():
            if part in SETTINGS and part in self.sections:
                survey = self.survey(part)
                survey.update(later.survey(part))
                section = tables.section(part, survey)
            self.sections[part] = section
            self.failed.pop(part, None)
        self.failed |= later.failed
        self.runs += [run for run in later.runs if run not in self.runs]

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            data = json.loads(path.read_text())
            if data["format"] != FORMAT:
                raise ValueError
            sections = {part: section_from_json(part, of) for part, of in data["parts"].items()}
            return cls(data["machine"], sections, data["failed"], data["runs"])
        except OSError as error:
            raise BenchError(f"Cannot read {path}: {error.strerror}.") from None
        except (AttributeError, KeyError, TypeError, ValueError):
            raise BenchError(f"{path} holds no results of this benchmark. Name another.") from None

    def save(self, path: Path) -> None:
        parts = {
            part: {"data": section.data} if part in SETTINGS else asdict(section)
            for part, section in self.sections.items()
        }
        data = {"format": FORMAT, "machine": self.machine, "runs": self.runs, "failed": self.failed}
        draft = path.with_name(path.name + ".new")
        draft.write_text(json.dumps(data | {"parts": parts}, separators=(",", ":")) + "\n")
        draft.replace(path)

    def machine_markdown(self) -> str:
        return "## Machine\n\n" + table(["what", "which"], list(self.machine.items()))

    def leads(self, parts: Collection[str]) -> list[Lead]:
        return [lead for part, of in self.sections.items() if part in parts for lead in of.leads]

    def verdicts_markdown(self) -> str:
        sections = self.sections.values()
        paragraphs = [
            targets_markdown([target for section in sections for target in section.targets]),
            leads_markdown(self.leads(self.sections)),
        ]
        if self.failed:
            rows = [[part, literal(reason)] for part, reason in self.failed.items()]
            paragraphs += ["## Not measured", table(["part", "why"], rows)]
        return "\n\n".join(paragraphs)

    def markdown(self) -> str:
        paragraphs = [self.machine_markdown()]
        if self.runs:
            paragraphs.append(table(list(self.runs[0]), [list(run.values()) for run in self.runs]))
        paragraphs += [section.markdown for section in self.sections.values() if section.markdown]
        return "\n\n".join([*paragraphs, self.verdicts_markdown()]) + "\n"
