"""Prints what is derived from the header: `version`, `reference` or `layout`. For update-abi."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

HEADER = Path(__file__).resolve().parent.parent / "include" / "ddp_abi.h"
TEXT = HEADER.read_text()
COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)
CODE = COMMENT.sub("", TEXT)


def version() -> Iterator[str]:
    yield ".".join(re.findall(r"DDP_VERSION_M[A-Z]+ = (\d+)", CODE))


# ---- reference


def prose_of(comment: str) -> str:
    text = re.sub(r"^ ?\*(?: |$)", "", comment[2:-2].strip(), flags=re.MULTILINE).strip()

    def mark(found: re.Match[str]) -> str:
        return found[0] if found[0][0] in "` " else f"`{found[0]}`"

    # Formulas and quoted code stay; names and pointers become code.
    names = r"^    .*|`.*?`|\b(?:ddp|DDP|LIBDDP)_\w+(?:\*|\(\))?|\*\w+"
    return re.sub(names, mark, text, flags=re.MULTILINE)


def name_of(code: str) -> str:
    code = COMMENT.sub("", code)
    functions = re.findall(r"\b(ddp_\w+)\((?!\*)", code)
    types = re.findall(r"typedef (?:struct |int32_t |.*\(\*)(ddp_\w+)", code)
    return ", ".join(f"`{name}`" for name in functions or types or re.findall(r"(\w+) =", code))


def reference() -> Iterator[str]:
    yield "# C reference"
    yield (
        "\nGenerated from [ddp_abi.h](../include/ddp_abi.h) by `scripts/update-abi --reference`.\n"
        "[C API](c-api.md) is the guided tour.\n"
    )
    yield prose_of(COMMENT.findall(TEXT)[0]).split("\n\n", 1)[1]
    body = TEXT[TEXT.index("/* ----") : TEXT.rindex("#ifdef __cplusplus")]
    for block in body.strip().split("\n\n"):
        comment = COMMENT.match(block)
        prose = prose_of(comment[0]) if comment else ""
        if title := re.match(r"---- (.*?) -+\s*", prose):
            yield f"\n## {title[1]}"
            prose = prose[title.end() :]
        if code := block[comment.end() if comment else 0 :].strip():
            yield f"\n### {name_of(code)}\n\n```c\n{code}\n```"
        if prose:
            yield f"\n{prose}"


# ---- layout


def facts() -> Iterator[tuple[str, str]]:
    """Each C expression that later versions must keep, and how they are to compare."""
    for struct, body in re.findall(r"\bstruct (\w+) \{(.*?)\}", CODE, re.DOTALL):
        yield f"sizeof({struct})", ">=" if "struct_size" in body else "=="
        body = re.sub(r"\(\*(\w+)\)\(.*?\)", r"\1", body, flags=re.DOTALL)
        for field in re.findall(r"(\w+)(?:\[\d+\])?[,;]", body):
            yield f"offsetof({struct}, {field})", "=="
            yield f"sizeof((({struct} *)0)->{field})", "=="
    for constant in re.findall(r"\b(DDP_\w+) =", CODE):
        if constant not in ("DDP_VERSION_MINOR", "DDP_VERSION_PATCH"):
            yield constant, "=="


def layout() -> Iterator[str]:
    prints = "".join(f'printf("%ld\\n", (long){expression});' for expression, _ in facts())
    source = f'#include <stdio.h>\n#include "{HEADER}"\nint main(void) {{ {prints} }}'
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "layout"
        subprocess.run(["cc", "-xc", "-", "-o", program], input=source, text=True, check=True)
        values = subprocess.check_output([program], text=True).split()
    yield "/* Written by scripts/update-abi. Every later header must compile with this. */"
    yield "#include <ddp_abi.h>\n#define KEEP(fact) _Static_assert(fact, #fact)\n"
    for (expression, relation), value in zip(facts(), values, strict=True):
        yield f"KEEP({expression} {relation} {value});"


if __name__ == "__main__":
    descriptions = {"version": version, "reference": reference, "layout": layout}
    print(*descriptions[sys.argv[1]](), sep="\n")
