"""Writes results into the marked blocks of the manual, and leaves the rest of it alone."""

import re
from pathlib import Path

from bench import plots
from bench.report import leads_markdown, targets_table
from bench.results import Results

BLOCK = re.compile(r"(?s)<!-- bench: ([\w-]+) -->\n.*?<!-- end -->\n")
WORST_LEADS = 20
CAPTIONS = {
    "headline": "libddp's allreduce against its peers",
    "settings": "Each library's allreduce against libddp's, in each setting",
}


def without_heading(markdown: str) -> str:
    return re.sub(r"\A## .*\n\n", "", markdown)


def plot_blocks(results: Results, folder: Path) -> dict[str, str]:
    folder.mkdir(exist_ok=True)
    return {
        f"plot-{name}": f"![{CAPTIONS[name]}](plots/{name}.svg)"
        for name in plots.write(results, lambda name: folder / f"{name}.svg")
    }


def write(results: Results, page: Path) -> None:
    """A block whose part has no results stays as it is."""
    text = page.read_text()
    has_plots = any(name.startswith("plot-") for name in BLOCK.findall(text))
    blocks = plot_blocks(results, page.parent / "plots") if has_plots else {}
    for part, section in results.sections.items():
        paragraphs = [without_heading(section.markdown), targets_table(section.targets)]
        blocks[part] = "\n\n".join(filter(None, paragraphs))
    if results.sections:
        blocks["machine"] = without_heading(results.machine_markdown())
        leads = results.leads(BLOCK.findall(text))
        blocks["leads"] = without_heading(leads_markdown(leads, WORST_LEADS))

    def filled(block: re.Match[str]) -> str:
        if block[1] not in blocks:
            return block[0]
        return f"<!-- bench: {block[1]} -->\n{blocks[block[1]]}\n\n<!-- end -->\n"

    page.write_text(BLOCK.sub(filled, text))
