"""Most tests of the backend run on the two newest releases of torch, with one installed libddp."""

import functools
from pathlib import Path

import pytest
from backend_support import OFFLINE

PREVIOUS = Path(__file__).parents[2] / ".tools" / "torch-previous"
PRELOAD = (
    "torch",
    "torch._dynamo",
    "torch._inductor.compile_fx",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.optim",
    "torch.distributed.pipelining",
    "torch.distributed.tensor.parallel",
)


@pytest.fixture(params=["newest", pytest.param("previous", marks=pytest.mark.slow)])
def torch_folders(request):
    """What to put first on the module path."""
    if request.param == "newest":
        return ()
    assert (PREVIOUS / "torch").is_dir(), f"{PREVIOUS} is missing. Run `scripts/test python`."
    return (str(PREVIOUS),)


@pytest.fixture
def run_on_newest(run_ranks):
    def run(size, function, *args, env=None, **options):
        __tracebackhide__ = True
        options = {"preload": PRELOAD, **options}
        return run_ranks(size, function, *args, env={**OFFLINE, **(env or {})}, **options)

    return run


@pytest.fixture
def run(run_on_newest, torch_folders):
    """run_ranks on each release."""
    return functools.partial(run_on_newest, folders=torch_folders)
