"""Every function of the header reaches every binding."""

import re

import pytest
from source_tree import HEADER, code_of, files_in

# The binding, where its code is, and how that code names a function which it calls.
BINDINGS = {
    "Python": ("bindings/python/ext", (".c", ".h"), r"\blib\.(ddp_\w+)"),
    "Rust's -sys crate": ("bindings/rust/libddp-sys/src", (".rs",), r"\bfn (ddp_\w+)"),
    "Rust": ("bindings/rust/libddp/src", (".rs",), r"\bsys::(ddp_\w+)"),
    "Go": ("bindings/go", (".go", ".c"), r"\b(ddp_\w+)\("),
}
NOT_NEEDED = {"Python": {"ddp_status_name"}}  # each status is an exception class
NOT_THE_BINDING = re.compile(r"_test\.go$|^bindings/go/.*/")


def functions_of(code):
    return set(re.findall(r"\b(ddp_\w+)\s*\((?!\*)", code))


def lacking(binding, header):
    folder, suffixes, use = BINDINGS[binding]
    used = set(NOT_NEEDED.get(binding, ()))
    for path in files_in(folder, *suffixes):
        if not NOT_THE_BINDING.search(str(path.relative_to(HEADER.parents[1]))):
            used.update(re.findall(use, re.sub(r"//.*", "", code_of(path))))
    return sorted(functions_of(header) - used)


@pytest.mark.parametrize("binding", BINDINGS)
def test_the_binding_has_every_function(binding):
    assert lacking(binding, code_of(HEADER)) == [], f"Add these to {BINDINGS[binding][0]}."


@pytest.mark.parametrize("binding", BINDINGS)
def test_a_new_function_would_be_missed(binding):
    grown = code_of(HEADER) + "ddp_status ddp_comm_novelty(ddp_comm *comm);"
    assert "ddp_comm_novelty" in lacking(binding, grown)
