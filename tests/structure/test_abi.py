"""The header and the installed library keep the rules that make the ABI stable."""

import os
import re

import pytest
from source_tree import HEADER, code_of, includes_of, output_of

import libddp

CODE = code_of(HEADER)
FUNCTIONS = set(re.findall(r"\b(ddp_\w+)\s*\((?!\*)", CODE))
STRUCTS = dict(re.findall(r"\bstruct\s*(\w*)\s*\{(.*?)\}", CODE, re.DOTALL))
COMPILERS = {"c": os.environ.get("CC", "cc"), "c++": os.environ.get("CXX", "c++")}
# Before glibc 2.34, threads and dlopen had files of their own. The loader serves thread locals.
PARTS_OF_LIBC = re.compile(r"(libc|libpthread|libdl|ld-linux[\w-]*)\.so\.\d")


def check_syntax(language, *flags, source=""):
    command = [COMPILERS[language], "-x", language, "-fsyntax-only", "-Werror", *flags]
    output_of(*command, "-I", HEADER.parent, "-", source=f"#include <{HEADER.name}>\n" * 2 + source)


def read_library(option):
    return output_of("env", "LC_ALL=C", "readelf", "--wide", option, libddp.library_path())


@pytest.mark.parametrize(
    ("language", "standard"), [("c", "c99"), ("c", "c17"), ("c++", "c++11"), ("c++", "c++20")]
)
def test_the_header_compiles_strictly(language, standard):
    prototypes = ["-Wstrict-prototypes"] if language == "c" else []
    check_syntax(language, f"-std={standard}", "-pedantic-errors", "-Wall", "-Wextra", *prototypes)


def test_every_function_has_c_linkage():
    again = "".join(f'extern "C" decltype({name}) {name};\n' for name in FUNCTIONS)
    check_syntax("c++", source=again)


def test_the_header_includes_only_stddef_and_stdint():
    assert includes_of(HEADER) == ["stddef.h", "stdint.h"]


def test_the_header_has_nothing_that_a_binding_cannot_mirror():
    assert re.findall(r"#\s*define\s+(\w+)", CODE) == ["DDP_ABI_H"]
    assert "..." not in CODE, "varargs"
    assert not re.findall(r"typedef\s+enum|\benum\s+\w", CODE), "an enum as a type"
    assert not [name for name, fields in STRUCTS.items() if ":" in fields], "bit-fields"
    for constants in re.findall(r"\benum\s*\{(.*?)\}", CODE, re.DOTALL):
        assert all("=" in constant for constant in constants.split(",")), constants


def test_no_struct_has_implicit_padding():
    check_syntax("c", "-Wpadded")


def test_every_struct_starts_with_its_size():
    assert "ddp_comm_options" in STRUCTS
    for name, fields in STRUCTS.items():
        if name != "ddp_device_statistics":  # kernels write it, and it never grows
            assert fields.split()[:2] == ["size_t", "struct_size;"], name


def test_the_library_exports_exactly_the_headers_functions_each_with_a_version():
    rows = [line.split() for line in read_library("--dyn-syms").splitlines()]
    symbols = [row for row in rows if len(row) >= 8 and row[4] != "LOCAL" and row[6].isdigit()]
    exported = dict(row[7].partition("@@")[::2] for row in symbols)
    assert set(exported) == FUNCTIONS
    assert [name for name, version in exported.items() if not version.startswith("DDP_1.")] == []


def test_the_library_has_its_soname_and_is_never_unloaded():
    dynamic = read_library("--dynamic")
    assert re.findall(r"\(SONAME\).*\[(.*)\]", dynamic) == ["libddp.so.1"]
    assert re.search(r"\(FLAGS_1\).*\bNODELETE\b", dynamic)


def test_the_library_needs_only_libc():
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", read_library("--dynamic"))
    assert "libc.so.6" in needed
    assert [name for name in needed if not PARTS_OF_LIBC.fullmatch(name)] == []
