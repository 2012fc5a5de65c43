"""From timings to verdicts, and from saved results to the report, the plots and the manual."""

import shlex
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from bench import __main__ as command
from bench import manual, tables
from bench.contenders import Layout, gather
from bench.report import MIB, Section, Target
from bench.results import Results
from bench.timings import PRIVATE, SHARED, Burst, Case, Heat, Problem, Survey
from bench.workshop import BenchError, Workshop
from doc_blocks import blocks_in

SMALL, LARGE = (Case("allreduce", "float32", size) for size in (8, 25 * MIB))
MACHINE = {"processor": "one"}


def heat(private, shared, **peers):
    times = {PRIVATE: private, SHARED: shared} | {f"{n} default": t for n, t in peers.items()}
    return Heat({name: {"far": [microseconds]} for name, microseconds in times.items()})


def results(heats, problems=(), machine=MACHINE):
    survey = Survey("2 ranks", heats, problems=list(problems))
    return Results(dict(machine), {"allreduce": tables.section("allreduce", survey)})


def rows(markdown, start):
    lines = ([cell.strip() for cell in line.split(" | ")] for line in markdown.splitlines())
    return [[*line[1:-1], line[-1].strip("| ")] for line in lines if line[0] == f"| {start}"]


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["bench", "--parts", "none", *map(str, arguments)])
    return command.main(command.parse_options())


def test_times_are_compared_at_one_distance():
    found = Heat()
    found.add(PRIVATE, [Burst(1, 20, 20), Burst(2, 20, 90), Burst(9, 90, 90)])
    found.add("ucc ring", [Burst(4, 90, 90), Burst(5, 90, 90), Burst(60, 90, 90)])
    found.add("ucc default", [Burst(7, 90, 90)])
    found.add("gloo free", [Burst(50, 20, 20)])
    assert found.best(PRIVATE) == (9, PRIVATE, True)
    assert found.best("ucc") == (5, "ucc ring", True)
    assert found.best("gloo") == (50, "gloo free", False)


def test_every_point_where_a_peer_is_ahead_is_listed_widest_first():
    behind = Case("allreduce", "bfloat16", MIB)
    found = results(
        {
            SMALL: heat(3, 1, mpich=2, gloo=400),
            LARGE: heat(70, 30, ucc=90, probe=20),
            behind: heat(50, 40, ucc=60, deepspeed=10),
        }
    )
    listed = found.verdicts_markdown().partition("## Where a peer is ahead")[2]
    assert "ahead: 2. At 1 of them" in listed
    assert listed.index(behind.title) < listed.index(SMALL.title)
    assert rows(listed, f"allreduce: {behind.title}") == [
        ["DeepSpeed, default", "10.0 µs", "50.0 (5.00x)", "40.0 (4.00x)"]
    ]
    assert rows(found.markdown(), "8 B") == [
        ["3.00", "1.00", "2.00", "-", "400", "**0.667** / 2.00"]
    ]


def test_a_target_without_its_peer_is_not_met():
    targets = results({LARGE: heat(70, 30, mpich=100)}).sections["allreduce"].targets
    verdicts = {target.case: target.met for target in targets}
    assert verdicts["allreduce, private, 25 MiB: best MPI / libddp"] is True
    assert verdicts["allreduce, shared, 25 MiB: best MPI / libddp"] is False
    assert verdicts["allreduce, shared, 25 MiB: Gloo / libddp"] is None


def test_runs_merge_case_by_case_and_give_a_report_and_plots(tmp_path, monkeypatch):
    wrong = [Problem("gloo free", case.title, "wrong", True) for case in (SMALL, LARGE)]
    first = results({SMALL: heat(3, 1, mpich=2), LARGE: heat(70, 30, gloo=900)}, wrong)
    first.sections["waiting"] = Section("## Waiting", {}, [Target("CPU", 3, "under", 2, "%")])
    first.save(tmp_path / "all.json")
    results({LARGE: heat(60, 20, ucc=80)}).save(tmp_path / "later.json")

    assert (
        run(monkeypatch, "--json", tmp_path / "all.json", "--merge", tmp_path / "later.json") == 0
    )
    survey = Results.load(tmp_path / "all.json").survey("allreduce")
    assert survey.heats == {SMALL: heat(3, 1, mpich=2), LARGE: heat(60, 20, ucc=80)}
    assert survey.problems == wrong[:1]
    report = (tmp_path / "all.md").read_text()
    assert rows(report, "CPU") == [["3.00%", "under 2%", "**missed**"]]
    assert rows(report, "25 MiB") == [["60.0", "20.0", "-", "80.0", "1.33 / 4.00"]]
    plot = tmp_path / "all-headline.svg"
    assert {"UCC", "80.0 µs", "20.0 µs"} <= set(ElementTree.parse(plot).getroot().itertext())
    assert plot.stat().st_size < 50_000


@pytest.mark.parametrize("content", [None, "[]", '{"format": 1}', "{"])
def test_what_cannot_be_merged_changes_nothing(tmp_path, monkeypatch, content):
    kept, other = tmp_path / "kept.json", tmp_path / "other.json"
    results({SMALL: heat(3, 1)}).save(kept)
    results({SMALL: heat(5, 5)}, machine={"processor": "another"}).save(other)
    if content:
        other.write_text(content)
    before = kept.read_text()
    with pytest.raises(BenchError, match="holds no results" if content else "cannot be merged"):
        run(monkeypatch, "--json", kept, "--merge", other)
    assert kept.read_text() == before


def test_the_manual_gets_the_parts_that_were_measured(tmp_path):
    page, block = tmp_path / "page.md", "<!-- bench: {} -->\n{}\n<!-- end -->\n"
    others = "prose\n" + block.format("hosts", "earlier")
    page.write_text(block.format("scratch", "old") + others)
    manual.write(Results(MACHINE, {"scratch": Section("## Scratch\n\nnew \\1", {})}), page)
    assert page.read_text() == block.format("scratch", "new \\1\n") + others


def test_the_manual_has_one_block_for_each_part():
    pages = (Path(command.__file__).parents[1] / "docs").glob("*.md")
    blocks = [name for page in pages for name in manual.BLOCK.findall(page.read_text())]
    assert sorted(name for name in blocks if name in command.PARTS) == sorted(command.PARTS)


def test_a_peer_that_does_not_install_is_absent_with_the_reason(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "ddp").touch()
    monkeypatch.setattr("bench.contenders.libddp", lambda *_: [])
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    field, absent = gather(Workshop(tmp_path, tmp_path / "tools"), ["mpich"], Layout())
    assert not field
    assert "python: No such file or directory" in absent["mpich"]
    assert not list(tmp_path.glob("tools/*/installed"))


def test_the_pages_commands_are_accepted(monkeypatch):
    for line in "".join(blocks_in("docs/benchmarks.md", "sh")).splitlines():
        monkeypatch.setattr(sys, "argv", shlex.split(line, comments=True))
        assert set(command.parse_options().parts) <= set(command.PARTS)
