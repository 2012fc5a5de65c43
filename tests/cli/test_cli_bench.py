import csv
import json

import pytest

SIZES = [0, 8, 4096, 1200000]


def bench(jobs, *options, launcher=()):
    sizes = ",".join(map(str, SIZES))
    result = jobs.run(*launcher, "bench", "--sizes", sizes, "--calls", 3, *options)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@pytest.mark.parametrize("memory", ["shared", "private"])
@pytest.mark.parametrize(
    ("collective", "bus_factor"), [("allreduce", 4 / 3), ("broadcast", 1), ("allgather", 2)]
)
def test_bus_bandwidth_follows_from_the_time(jobs, collective, bus_factor, memory):
    options = ["-n", 3, "--collective", collective, "--memory", memory, "--format", "json"]
    report = json.loads(bench(jobs, *options))
    assert (report["ranks"], report["collective"], report["memory"]) == (3, collective, memory)
    assert [row["bytes"] for row in report["results"]] == SIZES
    for row in report["results"]:
        assert row["calls"] == 3 and 0 < row["min_us"] <= row["median_us"] <= row["max_us"]
        expected = bus_factor * row["bytes"] / (row["median_us"] * 1e-6) / 1e9
        assert row["bus_gb_per_s"] == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(
    ("dtype", "memory"),
    [
        *((dtype, "buckets") for dtype in ("float32", "float64", "float16", "bfloat16")),
        *((dtype, "shared") for dtype in ("int8", "uint8", "int32", "int64")),
    ],
)
def test_every_dtype_passes_the_check_and_counts_its_traffic(jobs, dtype, memory):
    text = bench(jobs, "-n", 3, "--dtype", dtype, "--memory", memory, "--format", "csv")
    last = list(csv.DictReader(text.splitlines()))[-1]
    assert (last["dtype"], last["ranks"], last["bytes"]) == (dtype, "3", "1200000")
    assert 1.9 < (int(last["bytes_read"]) + int(last["bytes_written"])) / 1200000 < 2.1


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_the_check_allows_for_sums_that_round_or_wrap(jobs, dtype):
    result = jobs.run("bench", "-n", 41, "--dtype", dtype, "--sizes", 64, "--calls", 1)
    assert (result.returncode, result.stderr) == (0, "")


def test_without_n_it_is_one_rank_of_its_launcher(jobs):
    assert ", 1 rank," in bench(jobs)
    title, _, *rows = bench(jobs, launcher=["run", "-n", 2, jobs.ddp]).splitlines()
    assert ", 2 ranks," in title
    assert [int(row.split()[0]) for row in rows] == SIZES


def test_a_barrier_has_one_row_and_chooses_its_number_of_calls(jobs):
    result = jobs.run("bench", "-n", 2, "--collective", "barrier", "--format", "json")
    [row] = json.loads(result.stdout)["results"]
    assert row["bytes"] == 0 and row["calls"] >= 5


def test_a_wrong_result_is_an_error(jobs, preload):
    result = jobs.run("bench", "-n", 2, "--sizes", "100K", env=preload("faulty_allreduce.c"))
    assert result.returncode == 1 and "rank 1 got a wrong result" in result.stderr


def test_a_malformed_setting_is_named_once(jobs):
    result = jobs.run("bench", "-n", 3, env={"LIBDDP_TIMEOUT": "soon"})
    assert result.returncode == 1 and result.stderr.count("LIBDDP_TIMEOUT") == 1
