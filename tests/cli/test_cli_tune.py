import json
import math
import re
import subprocess

import pytest

TWO_HOSTS = {"LIBDDP_HOST_RANKS": "1"}


def tables_of(output):
    """By setting: its value, and the rows that were printed before it."""
    found = re.findall(r"((?:^[ \d.]+\n)+)(LIBDDP_\w+)=(\d+)", output, re.MULTILINE)
    return {
        name: (int(value), [[float(word) for word in row.split()] for row in rows.splitlines()])
        for rows, name, value in found
    }


def cost_with(limit, rows):
    return math.prod(within if size <= limit else beyond for size, within, beyond in rows)


@pytest.mark.parametrize(
    ("env", "names"),
    [({}, {"LIBDDP_INLINE_BYTES"}), (TWO_HOSTS, {"LIBDDP_PIECE_BYTES", "LIBDDP_LATENCY_BYTES"})],
)
def test_the_best_of_what_was_measured_is_saved_for_a_shell(jobs, tmp_path, env, names):
    path = tmp_path / "my tuning.sh"
    result = jobs.run("bench", "-n", 2, "--calls", 1, "--tune", path, env=env)
    assert (result.returncode, result.stderr) == (0, "")
    tables = tables_of(result.stdout)
    assert set(tables) == names
    shell = subprocess.check_output(["/bin/sh", "-c", '. "$0" && env', path], env={}, text=True)
    saved = dict(re.findall(r"(LIBDDP_\w+)=(\d+)", shell))
    assert saved == {name: str(value) for name, (value, _) in tables.items()}
    for name, (value, rows) in tables.items():
        if name == "LIBDDP_PIECE_BYTES":
            assert dict(rows)[value] == min(time for _, time in rows)
        else:
            least = min(cost_with(limit, rows) for limit in [0, *(row[0] for row in rows)])
            assert cost_with(value, rows) <= 1.1 * least  # the printed times are rounded


def test_figures_are_not_lost_if_the_file_cannot_be_written(jobs, tmp_path):
    result = jobs.run("bench", "-n", 2, "--calls", 1, "--tune", tmp_path / "absent" / "file")
    assert result.returncode == 1 and "No such file" in result.stderr
    assert "LIBDDP_INLINE_BYTES" in tables_of(result.stdout)


def test_one_rank_has_nothing_to_tune(jobs, tmp_path):
    result = jobs.run("bench", "--tune", tmp_path / "file")
    assert result.returncode == 2 and "Add -n 2" in result.stderr


def row_of(jobs, size, env):
    result = jobs.run("bench", "-n", 2, "--sizes", size, "--calls", 1, "--format", "json", env=env)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["results"][0], result.stderr


def test_a_block_within_the_inline_limit_is_read_whole_by_each_rank(jobs):
    for limit, times in [("8K", 3), ("8191", 1), ("1G", 3)]:
        assert row_of(jobs, "8K", {"LIBDDP_INLINE_BYTES": limit})[0]["bytes_read"] == times * 8192
    assert row_of(jobs, "32K", {"LIBDDP_INLINE_BYTES": "1G"})[0]["bytes_read"] == 32768


def test_a_reduction_beyond_the_latency_limit_is_pipelined(jobs):
    for limit, is_pipelined in [("4K", False), ("4095", True)]:
        env = {**TWO_HOSTS, "LIBDDP_LATENCY_BYTES": limit, "LIBDDP_LOG": "debug"}
        log = row_of(jobs, "4K", env)[1]
        [name] = set(re.findall(r'1024 float32 .* algorithm "(\w+)", by LIBDDP_LATENCY_BYTES', log))
        assert (name == "pipeline") == is_pipelined


def test_smaller_pieces_take_more_headers(jobs):
    sent = [
        row_of(jobs, "4M", {**TWO_HOSTS, "LIBDDP_PIECE_BYTES": piece})[0]["network_bytes"]
        for piece in ("1", "100001")
    ]
    assert sent[0] > sent[1] > 2 << 22
