"""`ddp run --tag`."""

import signal
import subprocess

import pytest
from cli_jobs import PATIENCE, finish, is_gone, script


def read_exactly(job, expected):
    assert job.stdout.read(len(expected)) == expected


def test_lines_written_in_pieces_stay_whole_and_in_order(jobs):
    program = script("""
        for line in range(300):
            for fd in (1, 2):
                os.write(fd, f"{rank} {fd} ".encode())
            for fd in (1, 2):
                os.write(fd, f"{line}\\n".encode())
    """)
    result = jobs.run("run", "-n", 3, "--tag", *program)
    for fd, text in ((1, result.stdout), (2, result.stderr)):
        expected = [f"[{rank}] {rank} {fd} {line}" for rank in range(3) for line in range(300)]
        assert sorted(text.splitlines(), key=lambda line: line[:3]) == expected


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        (b"tail", b"[0] tail\n"),
        (b"a\n\nb\n", b"[0] a\n[0] \n[0] b\n"),
        (b"a\r\nb\r\n", b"[0] a\r\n[0] b\r\n"),
        (b"\r1%\r2%\ndone\n", b"\r[0] 1%\r[0] 2%\n[0] done\n"),
        (b"1%\r2%\r", b"[0] 1%\r[0] 2%\r\n"),
        (b"\x00\xff%s\n", b"[0] \x00\xff%s\n"),
    ],
)
def test_each_line_and_each_redrawing_gets_one_tag(jobs, written, shown):
    job = jobs.start("run", "-n", 1, "--tag", "cat")
    assert job.communicate(written, timeout=PATIENCE) == (shown, b"")


def test_a_progress_bar_shows_at_once_and_other_lines_start_afresh(jobs):
    program = script("""
        if rank == 0:
            os.write(2, b"\\r10%")
            await_file("second")
            os.write(2, b"\\r20%\\n")
        else:
            await_file("first")
            print("news")
            await_file("second")
    """)
    variables = {"PYTHONUNBUFFERED": None}
    job = jobs.start("run", "-n", 2, "--tag", *program, stderr=subprocess.STDOUT, env=variables)
    read_exactly(job, b"\r[0] 10%")
    (jobs.folder / "first").touch()
    read_exactly(job, b"\n[1] news\n")
    (jobs.folder / "second").touch()
    assert job.stdout.read() == b"\r[0] 20%\n"


def test_long_lines_stay_whole(jobs):
    result = jobs.run("run", "-n", 3, "--tag", *script("print(str(rank) * 3_000_000)"))
    expected = [f"[{rank}] " + str(rank) * 3_000_000 for rank in range(3)]
    is_equal = sorted(result.stdout.splitlines()) == expected  # a diff would take minutes
    assert is_equal


def test_lines_too_long_to_hold_lose_nothing(jobs):
    result = jobs.run("run", "-n", 2, "--tag", *script("print('ab'[rank] * 40_000_000)"))
    lengths = {"[0] a": 0, "[1] b": 0}
    for line in result.stdout.splitlines():
        assert line.count(line[4]) == len(line) - 4
        lengths[line[:5]] += len(line) - 4
    assert list(lengths.values()) == [40_000_000] * 2


def test_a_closed_pipe_ends_the_ranks_as_it_would_without_tags(jobs):
    job = jobs.start("run", "-n", 2, "--tag", "yes")
    assert job.stdout.readline().endswith(b"] y\n")
    job.stdout.close()
    assert job.wait(PATIENCE) == 128 + signal.SIGPIPE


def test_output_that_cannot_be_written_fails_the_job(jobs):
    with open("/dev/full", "w") as full:
        result = jobs.run("run", "-n", 1, "--tag", "echo", "lost", stdout=full)
    assert result.returncode == 1 and "No space left" in result.stderr


def test_a_reader_that_stalls_cannot_keep_the_job_alive(jobs):
    program = script("announce(f'rank{rank}'); os.execvp('yes', ['yes'])")
    job = jobs.start("run", "-n", 2, "--tag", *program)
    pids = [jobs.pid("rank0"), jobs.pid("rank1")]
    job.stdout.readline()
    job.terminate()
    assert job.wait(PATIENCE) == -signal.SIGTERM
    assert all(map(is_gone, pids))


def test_what_a_ranks_helper_writes_last_is_kept(jobs):
    job = jobs.start("run", "-n", 1, "--tag", "sh", "-c", "(sleep 0.05; echo late) &")
    assert finish(job).stdout == "[0] late\n"
