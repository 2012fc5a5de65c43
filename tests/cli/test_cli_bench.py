import csv
import json

import pytest

SIZES = [0, 8, 4096, 1200000]
WITH_BLOCKS = ["allgather", "reduce_scatter", "gather", "scatter", "alltoall"]
# For 3 ranks.
BUS_FACTORS = {"allreduce": 4 / 3, "reduce": 1, "broadcast": 1, "pingpong": 2} | {
    name + form: 2 for name in WITH_BLOCKS for form in ("", "v")
}


def bench(jobs, *options, launcher=()):
    sizes = ",".join(map(str, SIZES))
    result = jobs.run(*launcher, "bench", "--sizes", sizes, "--calls", 3, *options)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@pytest.mark.parametrize("memory", ["shared", "private"])
@pytest.mark.parametrize(("collective", "bus_factor"), BUS_FACTORS.items())
def test_bus_bandwidth_follows_from_the_time(jobs, collective, bus_factor, memory):
    options = ["-n", 3, "--collective", collective, "--memory", memory, "--format", "json"]
    report = json.loads(bench(jobs, *options))
    assert (report["ranks"], report["collective"], report["memory"]) == (3, collective, memory)
    assert [row["bytes"] for row in report["results"]] == SIZES
    for row in report["results"]:
        assert row["calls"] == 3 and 0 < row["min_us"] <= row["median_us"] <= row["max_us"]
        expected = bus_factor * row["bytes"] / (row["median_us"] * 1e-6) / 1e9
        assert row["bus_gb_per_s"] == pytest.approx(expected, rel=0.02)
        assert row["network_bytes"] == 0


@pytest.mark.parametrize(
    ("collective", "blocks_between_hosts"),
    {"allreduce": 2, "reduce": 1, "pingpong": 2, "gatherv": 2, "scatter": 2, "alltoall": 8}.items(),
)
def test_bytes_between_two_hosts_are_counted(jobs, collective, blocks_between_hosts):
    options = ["-n", 4, "--collective", collective, "--sizes", "4M", "--calls", 1]
    result = jobs.run("bench", *options, "--format", "json", env={"LIBDDP_HOST_RANKS": "2"})
    assert (result.returncode, result.stderr) == (0, "")
    report = json.loads(result.stdout)
    assert report["hosts"] == 2
    assert 1 <= report["results"][0]["network_bytes"] / (blocks_between_hosts << 22) < 1.05


@pytest.mark.parametrize("collective", BUS_FACTORS)
def test_a_call_that_does_nothing_is_noticed(jobs, preload, collective):
    options = ["-n", 2, "--collective", collective, "--sizes", 64]
    result = jobs.run("bench", *options, env=preload("idle_collectives.c"))
    assert result.returncode == 1 and f"wrong result from {collective} " in result.stderr


def test_a_pingpong_needs_two_ranks(jobs):
    result = jobs.run("bench", "--collective", "pingpong")
    assert result.returncode == 2 and "Add -n 2" in result.stderr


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
