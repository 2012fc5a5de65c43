"""What an upgrade of torch may break stays in one module, and the manual's examples run."""

import ast
import re

import torch
import torch.distributed as dist
from backend_support import ROOT, start

PACKAGE = ROOT / "adapters" / "torch" / "backend"


def private_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute):
            names = [node.attr]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Import):
            names = [part for alias in node.names for part in alias.name.split(".")]
        elif isinstance(node, ast.ClassDef):
            names = [item.name for item in node.body if isinstance(item, ast.FunctionDef)]
        else:
            continue
        yield from (name for name in names if re.match(r"_[^_]", name))


def test_only_one_module_uses_private_names():
    users = {path.name: {*private_names(path)} for path in PACKAGE.glob("*.py")}
    assert users.pop("_internals.py")
    assert not any(users.values()), users


def run_page():
    text = (ROOT / "docs" / "torch-backend.md").read_text()
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert blocks
    exec("".join(blocks), {})


def test_the_manuals_examples_pass_their_assertions(run):
    run(2, run_page)


def watch_a_batch():
    rank, _ = start()
    from libddp.torch.backend import _channel, _internals

    seen, message = [], _channel.Channel.message

    def watched(*arguments):
        seen.append(_internals.batch_goes_on())
        return message(*arguments)

    _channel.Channel.message = watched
    calls = dist.isend, dist.isend, dist.irecv, dist.irecv
    works = dist.batch_isend_irecv([dist.P2POp(call, torch.ones(1), 1 - rank) for call in calls])
    works += [call(torch.ones(1), 1 - rank) for call in (dist.isend, dist.irecv)]
    assert all(work.wait() for work in works)
    assert seen == [True, True, True, False, False, False]


def test_the_end_of_a_batch_is_seen_as_nccl_needs_it(run):
    run(2, watch_a_batch)
