"""Each layer uses only the layers below it."""

import ast
import sys

import pytest
from source_tree import HEADER, ROOT, files_in, includes_of

# From the top down. The command is no layer: like any other host, it sees only the public header.
LAYERS = ["api", "train", "comm", "engine", "link", "control", "kernels", "base"]


def includes_outside(folder, *allowed):
    """The project's files that `folder` includes from elsewhere than itself and `allowed`."""
    homes = [ROOT / name for name in (folder, *allowed)]
    outside = []
    for path in files_in(folder, ".c", ".h"):
        for name in includes_of(path):
            places = (base / name for base in (path.parent, ROOT / folder, ROOT / "src", ROOT))
            found = next((place.resolve() for place in places if place.is_file()), HEADER)
            if found != HEADER and not any(found.is_relative_to(home) for home in homes):
                outside.append(f"{path.relative_to(ROOT)} includes {name}")
    return outside


def test_every_folder_of_src_has_its_place():
    assert {path.name for path in (ROOT / "src").iterdir() if path.is_dir()} == {"cli", *LAYERS}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_includes_only_those_below_it(layer):
    below = [f"src/{name}" for name in LAYERS[LAYERS.index(layer) + 1 :]]
    assert includes_outside(f"src/{layer}", *below) == []


@pytest.mark.parametrize("host", ["src/cli", "bindings", "examples"])
def test_a_host_includes_only_the_public_header(host):
    assert includes_outside(host) == []


def test_there_is_one_public_header():
    assert list(HEADER.parent.iterdir()) == [HEADER]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = "libddp" if node.level else None
            for alias in node.names:
                yield ".".join(filter(None, (package, node.module, alias.name)))


def test_the_python_binding_imports_no_framework_or_adapter_even_lazily():
    adapters = {f"libddp.{path.name}" for path in (ROOT / "adapters").iterdir()}
    allowed = {"libddp", "_typeshed", *sys.stdlib_module_names}
    for path in files_in("bindings/python", ".py", ".pyi"):
        if path.resolve().is_relative_to(ROOT / "adapters"):
            continue
        for name in imports_of(path):
            if name == "cloudpickle" and path.parent.name == "_launch":
                continue  # no framework, and loaded only by a call of libddp.launch
            parts = name.split(".")
            assert parts[0] in allowed and ".".join(parts[:2]) not in adapters, f"{path}: {name}"
