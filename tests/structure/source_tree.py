"""Facts that the structure tests read from the source tree."""

import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HEADER = ROOT / "include" / "ddp_abi.h"


def files_in(folder, *suffixes):
    found = sorted(path for path in (ROOT / folder).rglob("*") if path.suffix in suffixes)
    assert found, f"{folder} has no {suffixes} files"
    return found


def code_of(path):
    """A C file without its comments."""
    return re.sub(r"/\*.*?\*/", "", path.read_text(), flags=re.DOTALL)


def includes_of(path):
    return re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', code_of(path), re.MULTILINE)


def output_of(*command, source=None):
    __tracebackhide__ = True
    ended = subprocess.run(command, input=source, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def table_rows(text):
    """The cells of each row of a page's Markdown tables."""
    rows = [line.strip("|") for line in text.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in row.split("|")] for row in rows]
