"""The header and the library keep what each version in tests/abi promised."""

import re
import sys
from xml.etree import ElementTree

import pytest
from source_tree import HEADER, ROOT

ABI = ROOT / "tests" / "abi"
each_version = pytest.mark.parametrize(
    "recorded", sorted(ABI.glob("*.*/")), ids=lambda folder: folder.name
)
STRICT = ["-fsyntax-only", "-Werror", "-pedantic-errors", "-Wall", "-Wextra"]


def describe_header(run, what):
    return run(sys.executable, ROOT / "scripts" / "describe_header.py", what)


@pytest.fixture(scope="module")
def current(run, build):
    return run(ABI / "dump", build / "lib" / "libddp.so")


def structs_of(dump):
    return [each for each in dump.iter("class-decl") if "size-in-bits" in each.attrib]


@pytest.fixture
def abidiff(run, tmp_path):
    """Compares two dumps, without the fields that the newer one has appended.

    abidiff's own rule for appended fields would also hide other changes to those structs.
    """

    def compare(old, new, **options):
        known = {each.get("name"): each for each in structs_of(ElementTree.fromstring(old))}
        trimmed = ElementTree.fromstring(new)
        for struct in structs_of(trimmed):
            end = int(known.get(struct.get("name"), struct).get("size-in-bits"))
            for field in struct.findall("data-member"):
                if int(field.get("layout-offset-in-bits")) >= end:
                    struct.remove(field)
                    struct.set("size-in-bits", str(end))
        (tmp_path / "old").write_text(old)
        ElementTree.ElementTree(trimmed).write(tmp_path / "new")
        command = ["abidiff", "--no-default-suppression", "--no-added-syms", "old", "new"]
        return run(*command, cwd=tmp_path, **options)

    return compare


def test_the_headers_version_is_recorded(run):
    assert (ABI / describe_header(run, "version").strip()).is_dir(), "Run scripts/update-abi."


def test_the_reference_is_the_headers(run):
    page = (ROOT / "docs" / "c-reference.md").read_text()
    assert page == describe_header(run, "reference"), "Run scripts/update-abi --reference."
    headings = "".join(re.findall(r"^### .*", page, re.MULTILINE))
    for function in re.findall(r"^\w.*\b(ddp_\w+)\((?!\*)", HEADER.read_text(), re.MULTILINE):
        assert f"`{function}`" in headings


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize(("language", "standard"), [("c", "c99"), ("c++", "c++11")])
def test_the_header_compiles_alone(run, compiler, language, standard):
    run(compiler, "-x", language, f"-std={standard}", *STRICT, HEADER)


@each_version
def test_abidiff_finds_only_additions(abidiff, recorded, current):
    abidiff((recorded / "libddp.abi").read_text(), current)


def test_abidiff_lets_a_struct_grow_but_not_shrink(abidiff, current):
    dump = ElementTree.fromstring(current)
    for struct in structs_of(dump):
        if struct.get("name") == "ddp_call_options":
            last = struct.findall("data-member")[-1]
            struct.remove(last)
            struct.set("size-in-bits", last.get("layout-offset-in-bits"))
    shorter = ElementTree.tostring(dump, encoding="unicode")
    abidiff(shorter, current)
    assert "data member deletion" in abidiff(current, shorter, fails=True)


@pytest.mark.parametrize(
    ("now", "before"),
    [
        ("ddp_barrier", "ddp_fence"),
        ("<type-decl name='double' size-in-bits='64'", "<type-decl name='float' size-in-bits='32'"),
        ("layout-offset-in-bits='64'", "layout-offset-in-bits='72'"),
    ],
    ids=["a function is gone", "a type differs", "a field has moved"],
)
def test_abidiff_notices_a_break(abidiff, current, now, before):
    assert "changes summary" in abidiff(current.replace(now, before), current, fails=True)


@each_version
def test_sizes_offsets_and_constants_stay(run, recorded):
    run("gcc", "-xc", "-std=c11", *STRICT, "-I", HEADER.parent, recorded / "layout.inc")


@pytest.mark.parametrize(
    ("before", "now"),
    [("DDP_AVG = 2", "DDP_AVG = 12"), ("uint64_t set;", "uint64_t inserted, set;")],
)
def test_the_layout_notices_a_break(run, tmp_path, before, now):
    (tmp_path / HEADER.name).write_text(HEADER.read_text().replace(before, now))
    command = ["gcc", "-xc", "-fsyntax-only", "-I", tmp_path, ABI / "1.0" / "layout.inc"]
    assert "static assertion failed" in run(*command, fails=True)


@each_version
def test_an_old_client_runs_also_with_smaller_and_larger_structs(
    run, recorded, prefix, client, check_client, tmp_path
):
    run("gcc", "-I", recorded, client, "-L", prefix / "lib", "-lddp", "-o", tmp_path / "client")
    check_client(prefix / "bin" / "ddp", tmp_path / "client", LD_LIBRARY_PATH=prefix / "lib")
