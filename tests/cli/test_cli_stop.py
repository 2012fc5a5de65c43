"""How a job ends: failures, signals, and what is left."""

import os
import signal

import pytest
from cli_jobs import finish, is_gone, script, state_of
from shared_support import eventually

# Each rank leaves a grandchild in another session, below a parent that stays.
WITH_OFFSPRING = """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if os.fork() == 0:
        os.setsid()
        announce(f"child{rank}" if os.fork() else f"grandchild{rank}")
        time.sleep(300)
    announce(f"rank{rank}")
    await_file("go")
"""
FAMILY = [f"{name}{rank}" for name in ("rank", "child", "grandchild") for rank in range(2)]

# Blocked signals are taken one by one, where a Python handler could merge two.
LOG_SIGNALS = """
    watched = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1}
    signal.pthread_sigmask(signal.SIG_BLOCK, watched | {signal.SIGUSR2})
    if rank == 2:
        os.setsid()
    announce(f"rank{rank}")
    got = []
    while (number := signal.sigwait(watched | {signal.SIGUSR2})) != signal.SIGUSR2:
        got.append(int(number))
        announce(f"got{rank}")
    os.write(1, f"{got}\\n".encode())
"""


def test_the_first_failure_is_reported_after_the_others_have_had_their_say(jobs):
    program = script("""
        if rank == 1:
            announce("cause")
            sys.exit(7)
        await_exit("cause")
        time.sleep(0.2)
        sys.exit(f"rank {rank} lost a peer")
    """)
    result = jobs.run("run", "-n", 3, "--grace", 60, "--tag", *program)
    assert result.returncode == 7
    assert "rank 0 lost a peer" in result.stderr and "rank 2 lost a peer" in result.stderr
    assert result.stderr.endswith(f"rank 1 (pid {jobs.pid('cause')}) exited with code 7.\n")


def test_the_order_of_exits_is_kept_when_they_are_seen_together(jobs):
    program = script("""
        announce(f"rank{rank}")
        await_file(f"go{rank}")
        sys.exit(10 + rank)
    """)
    job = jobs.start("run", "-n", 3, *program)
    pids = [jobs.pid(f"rank{rank}") for rank in range(3)]
    keeper = parent_of(pids[0])
    os.kill(keeper, signal.SIGSTOP)
    eventually(lambda: state_of(keeper) == "T")
    for rank in (1, 2, 0):
        (jobs.folder / f"go{rank}").touch()
        eventually(lambda rank=rank: is_gone(pids[rank]))
    os.kill(keeper, signal.SIGCONT)
    assert finish(job).returncode == 11


def test_a_victim_that_exits_first_is_not_taken_for_the_cause(jobs):
    program = script("""
        import site; site.main()
        import libddp
        comm = libddp.Communicator()
        if rank == 1:
            comm.close()
            await_exit("victim")
            sys.exit(7)
        announce("victim")
        comm.barrier()
    """)
    result = jobs.run("run", "-n", 2, "--grace", 60, *program)
    assert result.returncode == 7 and "rank 1 (pid" in result.stderr


def test_a_rank_that_dies_of_a_signal_is_reported_with_it(jobs):
    program = script("os.kill(os.getpid(), signal.SIGKILL) if rank else time.sleep(300)")
    result = jobs.run("run", "-n", 2, "--grace", 0, *program)
    assert result.returncode == 128 + signal.SIGKILL
    assert "stopped rank 0 with SIGTERM" in result.stderr
    assert "rank 1 (pid" in result.stderr and "signal 9 (Killed)" in result.stderr


def test_a_rank_that_outlasts_sigterm_gets_sigkill(jobs):
    program = script("""
        if rank == 1:
            await_file("ready")
            sys.exit(3)
        signal.signal(signal.SIGTERM, lambda *_: print("not yet", flush=True))
        announce("ready")
        time.sleep(300)
    """)
    result = jobs.run("run", "-n", 2, "--grace", 0, "--kill-after", 1, *program)
    assert (result.returncode, result.stdout) == (3, "not yet\n")
    assert "stopped rank 0 with SIGKILL" in result.stderr


def test_a_rank_that_ends_well_stops_nobody(jobs):
    program = script("""
        announce(f"rank{rank}")
        if rank == 0:
            await_exit("rank1")
            time.sleep(0.2)
            print("finished")
    """)
    result = jobs.run("run", "-n", 2, "--grace", 0, "--kill-after", 0, *program)
    assert (result.returncode, result.stdout, result.stderr) == (0, "finished\n", "")


def test_exit_codes_survive_a_parent_that_ignores_sigchld(jobs):
    def ignore():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    assert jobs.run("run", "-n", 2, "sh", "-c", "exit 5", preexec_fn=ignore).returncode == 5


@pytest.mark.parametrize("options", [[], ["--tag"]])
def test_a_job_that_ends_well_leaves_no_process(jobs, options):
    job = jobs.start("run", "-n", 2, "--kill-after", 0.1, *options, *script(WITH_OFFSPRING))
    family = [jobs.pid(name) for name in FAMILY]
    (jobs.folder / "go").touch()
    assert finish(job).returncode == 0
    assert all(map(is_gone, family))


def parent_of(pid):
    with open(f"/proc/{pid}/stat") as stat:
        return int(stat.read().rpartition(")")[2].split()[1])


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_sigkill_of_ddp_leaves_no_process(jobs, kill):
    job = jobs.start("run", "-n", 2, "--kill-after", 300, *script(WITH_OFFSPRING))
    family = [jobs.pid(name) for name in FAMILY]
    keeper = parent_of(family[0])
    eventually(lambda: os.getpgid(keeper) == keeper)
    kill(job.pid, signal.SIGKILL)
    finish(job)  # returns once no process holds the pipes
    eventually(lambda: all(map(is_gone, [*family, keeper])))


def test_ranks_die_with_their_keeper(jobs):
    job = jobs.start("run", "-n", 2, *script("announce(f'rank{rank}'); time.sleep(300)"))
    pids = [jobs.pid("rank0"), jobs.pid("rank1")]
    os.kill(parent_of(pids[0]), signal.SIGKILL)
    assert "was killed" in finish(job).stderr
    eventually(lambda: all(map(is_gone, pids)))


def as_timeout_does(pid, number):
    os.kill(pid, number)
    os.killpg(pid, number)


@pytest.mark.parametrize(
    ("number", "send"),
    [
        *((number, os.kill) for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)),
        *((signal.SIGTERM, send) for send in (os.kill, os.killpg, as_timeout_does)),
        (signal.SIGUSR1, os.killpg),
    ],
)
def test_each_rank_gets_a_signal_exactly_once(jobs, number, send):
    def handle_by_default():
        signal.signal(number, signal.SIG_DFL)

    arguments = ["run", "-n", 3, "--kill-after", 300, *script(LOG_SIGNALS)]
    job = jobs.start(*arguments, preexec_fn=handle_by_default)
    for rank in range(3):
        jobs.pid(f"rank{rank}")
    send(job.pid, number)
    for rank in range(3):
        jobs.pid(f"got{rank}")
    job.send_signal(signal.SIGUSR2)
    result = finish(job)
    assert (result.returncode, result.stdout) == (0, f"[{number:d}]\n" * 3)


def test_a_user_signal_starts_no_deadline(jobs):
    job = jobs.start("run", "-n", 1, "--kill-after", 0, *script(LOG_SIGNALS))
    jobs.pid("rank0")
    job.send_signal(signal.SIGUSR1)
    jobs.pid("got0")
    job.send_signal(signal.SIGUSR2)
    assert finish(job).returncode == 0


@pytest.mark.parametrize("handler", ["SIG_DFL", "SIG_IGN"])
def test_ddp_dies_of_the_signal_that_ended_the_job(jobs, handler):
    program = script(f"""
        signal.signal(signal.SIGTERM, signal.{handler})
        announce(f"rank{{rank}}")
        time.sleep(300)
    """)
    job = jobs.start("run", "-n", 2, "--kill-after", 0.5, *program)
    pids = [jobs.pid("rank0"), jobs.pid("rank1")]
    job.terminate()
    assert finish(job).returncode == -signal.SIGTERM
    assert all(map(is_gone, pids))
