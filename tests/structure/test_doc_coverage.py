"""Each code block of the README and the manual is run by a test, or listed with a reason."""

import pytest
from doc_blocks import BLOCKS, block_with
from source_tree import ROOT

COMMANDS = "tests/structure/test_doc_commands.py"
EXAMPLES = "tests/structure/test_doc_examples.py"
FRAGMENTS = "tests/structure/test_doc_fragments.py"
PACKAGES = "tests/packages/test_c_users.py"

# The file that takes all of a page's blocks in a language, and so also a new one.
WHOLE_PAGES = {
    ("README.md", "c"): FRAGMENTS,
    ("README.md", "python"): FRAGMENTS,
    ("docs/adapters.md", "python"): EXAMPLES,
    ("docs/c-api.md", "c"): EXAMPLES,
    ("docs/c-reference.md", "c"): "tests/packages/test_stable_abi.py",  # they are the header's
    ("docs/checkpoints.md", "python"): "tests/trainer/test_checkpoint_and_data_pages.py",
    ("docs/config.md", "python"): "tests/trainer/test_config.py",
    ("docs/config.md", "toml"): COMMANDS,
    ("docs/data.md", "python"): "tests/trainer/test_checkpoint_and_data_pages.py",
    ("docs/go.md", "go"): "bindings/go/library_test.go",
    ("docs/go.md", "sh"): "bindings/go/library_test.go",
    ("docs/gpu.md", "c"): FRAGMENTS,  # only compiled
    ("docs/jax.md", "python"): "tests/jax/test_jax_sources.py",
    ("docs/mixed-precision.md", "c"): FRAGMENTS,  # only compiled
    ("docs/mixed-precision.md", "python"): "tests/precision/test_page.py",
    ("docs/python.md", "python"): EXAMPLES,
    ("docs/pytorch.md", "python"): EXAMPLES,
    ("docs/recovery.md", "c"): FRAGMENTS,
    ("docs/rust.md", "rust"): "bindings/rust/libddp/src/lib.rs",
    ("docs/servers.md", "python"): EXAMPLES,
    ("docs/strategies.md", "c"): EXAMPLES,
    ("docs/torch-backend.md", "python"): "tests/torch_backend/test_sources.py",
    ("docs/trainer.md", "python"): "tests/trainer/test_trainer_examples.py",
}
# The file that runs the block with these words. COMMANDS leaves out the lines of other launchers.
SINGLE_BLOCKS = {
    ("README.md", "--node-rank 1"): COMMANDS,
    ("docs/c-api.md", "pkg-config"): PACKAGES,
    ("docs/cli.md", "--tag"): COMMANDS,
    ("docs/cli.md", "--node-rank 1"): COMMANDS,
    ("docs/cli.md", "--format csv"): COMMANDS,
    ("docs/config.md", "ddp run"): COMMANDS,
    ("docs/installing.md", "line.py"): COMMANDS,
    ("docs/installing.md", "find_package"): PACKAGES,
    ("docs/installing.md", "FetchContent"): PACKAGES,
    ("docs/installing.md", "pkg-config"): PACKAGES,
    ("docs/launchers.md", "torchrun"): COMMANDS,
    ("docs/launchers.md", "libddp.launch("): "tests/launchers/test_launch.py",
    ("docs/launchers.md", "torch_store"): FRAGMENTS,
    ("docs/observing.md", "LIBDDP_TIMELINE"): COMMANDS,
    ("docs/pipeline.md", "libddp.torch.Pipeline("): "tests/python/pipeline_support.py",
    ("docs/pipeline.md", "count_flops"): "tests/python/pipeline_support.py",
    ("docs/pipeline.md", "load_state_dict"): "tests/python/pipeline_support.py",
    ("docs/pipeline.md", "lj.Pipeline("): "tests/python/pipeline_support.py",
    ("docs/ray.md", "WorkerGroup"): "tests/ray/test_ray.py",
    ("docs/ray.md", "ScalingConfig"): "tests/ray/test_ray.py",
    ("docs/security.md", "LIBDDP_TOKEN"): COMMANDS,
    ("docs/servers.md", "--servers"): COMMANDS,
    ("docs/servers.md", "LIBDDP_TOKEN"): COMMANDS,
}
# COMMANDS still checks the syntax, files, options and variables of those that are shell.
NOT_RUN = {
    ("README.md", "scripts/train"): "It installs packages, and runs these tests.",
    ("docs/benchmarks.md", "--budget"): "It installs the peers, and measures for minutes.",
    ("docs/cli.md", "ddp serve"): "It names another host.",
    ("docs/cli.md", "--tune"): "It needs a cluster.",
    ("docs/cli.md", "srun -N 4 ddp doctor"): "It needs a cluster.",
    ("docs/cli.md", "exited with code"): "It is output.",
    ("docs/cli.md", "PROBLEM"): "It is output.",
    ("docs/config.md", "Did you mean"): "It is output.",
    ("docs/contributing.md", "--preset"): "It builds and runs the tests.",
    ("docs/data.md", "partner ="): "It is pseudocode, which tests/python/test_sampler.py follows.",
    ("docs/failures.md", "must call the same"): "It is output.",
    ("docs/failures.md", "drifted apart"): "It is output.",
    ("docs/failures.md", "have not arrived"): "It is output.",
    ("docs/gpu.md", "pip install"): "It installs nvcc, and compiles every kernel twice.",
    ("docs/installing.md", "--install"): "It is one more whole build, into the user's home.",
    ("docs/launchers.md", "sbatch"): "It needs a cluster. tests/launchers runs the script on one.",
    ("docs/observing.md", "Its last operations"): "It is output.",
    ("docs/rust.md", "[dependencies]"): "It has no real URL. bindings/rust/check-as-user has one.",
    ("docs/rust.md", "scripts/test rust"): "It runs a stage of the tests, which runs that example.",
    ("docs/rust.md", "cargo bench"): "It measures.",
}


def test_every_block_is_run_or_listed():
    listed = {(page, block_with(page, words)) for page, words in SINGLE_BLOCKS | NOT_RUN}
    left = [
        block
        for block in BLOCKS
        if (block.page, block.language) not in WHOLE_PAGES
        and (block.page, block.text) not in listed
    ]
    assert left == [], "Run each in a test and name that here, or give the reason in NOT_RUN."


@pytest.mark.parametrize("runners", [WHOLE_PAGES, SINGLE_BLOCKS], ids=["pages", "blocks"])
def test_the_named_files_read_their_pages(runners):
    for (page, _), runner in runners.items():
        assert page.removeprefix("docs/") in (ROOT / runner).read_text(), (page, runner)
