import re

import pytest


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ("", "Commands:"),
        ("train", "Use run, serve, bench, doctor or info"),
        ("run true", "ddp run -n 2"),
        ("run true -n 2", "before the program"),
        ("run -n 2", "name a program"),
        ("run -n", "write -n N"),
        ("run -n 0 true", "from 1 to 4096"),
        ("run -n 2x true", "from 1 to 4096"),
        ("run -n 99999999999999999999 true", "from 1 to 4096"),
        ("run -n 2 --grace nan true", "number of seconds"),
        ("run -n 2 --kill-after=-1 true", "number of seconds"),
        ("run -n 2 --port 65536 true", "from 1 to 65535"),
        ("run -n 2 --tag=1 true", "takes no value"),
        ("run -n 2 --node-rank 1 true", "Give --nnodes too"),
        ("run -n 2 --nnodes 2 --address a:1 true", "its own --node-rank"),
        ("run -n 2 --nnodes 2 --node-rank 2 true", "from 0 to 1"),
        ("run -n 2 --nnodes 2 --node-rank 1 true", "such as node0:29400"),
        ("run -n 2 --nnodes 2 --node-rank 1 --address node0 true", "such as node0:29400"),
        ("run -n 2 --max-restarts -1 true", "from 0 to"),
        ("run -nproc 2 true", "-nproc is not an option"),
        ("run --nproc-per-node=2 true", "ranks with -n"),
        ("run -n 2 --hosts a,b true", "with --nnodes"),
        ("doctor -n 2", "ddp run -n N ddp doctor"),
        ("bench --dtype float8", "float32, float64, float16, bfloat16, int8"),
        ("bench --collective scan", "allreduce, reduce, broadcast"),
        ("bench --sizes 4K,", "such as 8,4K,25M"),
        ("bench --sizes -8", "such as 8,4K,25M"),
        ("bench --sizes 17179869184G", "such as 8,4K,25M"),
        ("bench -n 2 --sizes 6", "multiples of 4"),
        ("bench --memory buckets --dtype int32", "floating-point"),
        ("bench --memory buckets --collective barrier", "allreduce"),
        ("bench --calls 0", "from 1 to"),
        ("run -n 1 --servers -1 true", "--servers"),
        ("serve", "give an address"),
        ("serve --address node", "HOST:PORT"),
        ("doctor --timeout 0", "above 0"),
        ("doctor --nnodes 2", "its own --node-rank"),
        ("info all", "all is not an option"),
    ],
)
def test_bad_usage_gives_code_2_and_one_remedy(jobs, arguments, remedy):
    result = jobs.run(*arguments.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.count(remedy) == 1


def test_a_word_cannot_forge_a_line_or_drive_the_terminal(jobs):
    result = jobs.run("x\nddp: fine\x1b[2J%s")
    assert result.stderr.splitlines()[0].startswith('ddp: "x ddp: fine?[2J%s" is not')


@pytest.mark.parametrize("command", ["run", "serve", "bench", "doctor"])
def test_the_manual_has_every_option_of_the_help(jobs, command, pytestconfig):
    result = jobs.run(command, "--help")
    options = set(re.findall(r"^ +(?:-\w, )?(--[a-z-]+)", result.stdout, re.MULTILINE))
    manual = (pytestconfig.rootpath / "docs" / "cli.md").read_text()
    assert result.returncode == 0 and len(options) > 3
    assert {option for option in options - {"--help"} if f"`{option}" not in manual} == set()


def test_the_version_is_the_headers(jobs, pytestconfig):
    header = (pytestconfig.rootpath / "include" / "ddp_abi.h").read_text()
    version = ".".join(re.findall(r"DDP_VERSION_\w+ = (\d+)", header))
    assert jobs.run("--version").stdout == f"ddp {version}\n"


def test_info_lists_kernels_and_settings(jobs):
    result = jobs.run("info", env={"LIBDDP_KERNELS": "scalar", "LIBDDP_TIMEOUT": None})
    assert result.returncode == 0
    assert re.search(r"^kernels +scalar \(available: .*scalar", result.stdout, re.MULTILINE)
    assert re.search(r"^transports +\S", result.stdout, re.MULTILINE)
    assert "LIBDDP_KERNELS = scalar (default: auto)" in result.stdout
    assert re.search(r"LIBDDP_TIMEOUT is not set \(default: \d+\)\n +Seconds", result.stdout)


def test_info_says_whether_ucx_is_there(jobs):
    assert re.search(r"^UCX +found", jobs.run("info").stdout, re.MULTILINE)
    without = jobs.run("info", env={"LIBDDP_UCX_LIBRARY": "/no/libucp.so.0"})
    assert re.search(r"^UCX +not found.*InfiniBand.*install", without.stdout, re.MULTILINE)


def test_info_says_why_there_is_no_gpu_and_that_the_kernels_are_built(jobs):
    result = jobs.run("info", env={"LIBDDP_CUDA_LIBRARY": "/no/libcuda.so.1"})
    assert result.returncode == 0
    assert re.search(
        r"^GPUs +0\n +driver +.*/no/libcuda.so.1.*Install", result.stdout, re.MULTILINE
    )
    assert re.search(r"^ +kernels +.* sm_80 sm_90 .*compute_\d+,", result.stdout, re.MULTILINE)


def test_info_still_lists_when_a_variable_is_malformed(jobs):
    result = jobs.run("info", env={"LIBDDP_TIMEOUT": "soon"})
    assert result.returncode == 1
    assert "LIBDDP_TIMEOUT = soon" in result.stdout and "LIBDDP_KERNELS" in result.stdout
    assert 'LIBDDP_TIMEOUT is "soon"' in result.stderr


def test_output_that_cannot_be_written_is_an_error(jobs):
    with open("/dev/full", "w") as full:
        result = jobs.run("info", stdout=full)
    assert result.returncode == 1 and "cannot write" in result.stderr
