"""The code blocks of the README and the manual."""

import re
from typing import NamedTuple

from source_tree import ROOT, files_in

PAGES = ["README.md", *(str(path.relative_to(ROOT)) for path in files_in("docs", ".md"))]
FENCED = re.compile(r"^ *```(\w*).*\n((?s:.*?))^ *```", re.MULTILINE)


class Block(NamedTuple):
    page: str
    language: str
    text: str


BLOCKS = [
    Block(page, *found) for page in PAGES for found in FENCED.findall((ROOT / page).read_text())
]


def blocks_in(page, language):
    found = [block.text for block in BLOCKS if (block.page, block.language) == (page, language)]
    assert found, f"{page} has no {language}"
    return found


def block_with(page, words):
    found = [block.text for block in BLOCKS if block.page == page and words in block.text]
    assert len(found) == 1, f"{page} has {len(found)} blocks with {words!r}"
    return found[0]
