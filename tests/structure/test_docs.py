"""The manual agrees with the library, and its links lead somewhere."""

import re

import pytest
from source_tree import HEADER, ROOT, code_of, files_in, table_rows

import libddp

README = ROOT / "README.md"
PAGES = files_in("docs", ".md")


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def relative_links(page):
    """Each link as a path and an anchor."""
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose_of(page))):
        if not re.match(r"\w+:", target):
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def rows_of(page, prefix):
    rows = table_rows(prose_of(ROOT / "docs" / page))
    return [[cell.strip("`") for cell in row] for row in rows if row[0].startswith(f"`{prefix}")]


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in relative_links(page):
        assert path.exists() and path.is_relative_to(ROOT), path
        assert not anchor or anchor in anchors_of(path), f"{path}#{anchor}"


def test_the_files_that_the_architecture_names_exist():
    page = prose_of(ROOT / "docs" / "architecture.md")
    named = re.findall(r"`((?:src|adapters|bindings|tests)/[\w/.]+)`", page)
    assert len(named) > 12 and [path for path in named if not (ROOT / path).exists()] == []


def test_the_readme_links_to_every_page():
    assert set(PAGES) - {path for path, _ in relative_links(README)} == set()


def test_the_settings_page_lists_the_librarys_settings_and_defaults():
    documented = [(name, default) for name, default, *_ in rows_of("settings.md", "LIBDDP_")]
    actual = [(setting.name, setting.default) for setting in libddp.settings().values()]
    assert sorted(documented) == sorted(actual)


def test_the_failures_page_lists_every_error():
    documented = {row[0] for row in rows_of("failures.md", "DDP_ERROR_")}
    assert documented == set(re.findall(r"\bDDP_ERROR_\w+", code_of(HEADER)))
