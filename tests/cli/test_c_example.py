import re
import subprocess

import pytest


@pytest.fixture(scope="module")
def spirals(ddp_binary, tmp_path_factory, pytestconfig):
    """Built as a user would: as C99, from the header and the library alone."""
    root, library = pytestconfig.rootpath, ddp_binary.parent.parent / "lib"
    program = tmp_path_factory.mktemp("example") / "spirals"
    flags = ["-std=c99", "-O2", f"-I{root}/include", f"-Wl,-rpath,{library}"]
    inputs = [root / "examples" / "spirals.c", library / "libddp.so.1", "-lm"]
    subprocess.run(["cc", *flags, *inputs, "-o", program], check=True)
    return program


def losses_and_accuracy(result):
    assert (result.returncode, result.stderr) == (0, "")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]
    return losses, float(re.search(r"accuracy: (\S+)%", result.stdout)[1])


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_ranks_learn_what_one_process_learns(jobs, spirals, ranks):
    losses, accuracy = losses_and_accuracy(jobs.run(command=[spirals]))
    assert accuracy > 95 and losses[-1] < losses[0] / 2
    together = losses_and_accuracy(jobs.run("run", "-n", ranks, spirals))
    assert together == (pytest.approx(losses, abs=1e-5), accuracy)
