"""`ddp run --keep-going` leaves the survivors to shrink. tests/hosts has several nodes."""

import sys

from cli_jobs import script

SURVIVE = """
import os, signal, time, libddp
comm = libddp.Communicator()
if comm.rank == 0:
    os.kill(os.getpid(), signal.SIGKILL)
try:
    comm.barrier()
except libddp.PeerLostError:
    comm, _ = comm.shrink()
time.sleep(0.3)
comm.barrier()
os.write(1, b"%d\\n" % comm.size)
"""


def test_the_survivors_finish_and_the_lost_rank_is_named(jobs):
    options = ["-n", 3, "--keep-going", "--grace", 0]
    result = jobs.run("run", *options, sys.executable, "-c", SURVIVE)
    assert (result.returncode, result.stdout) == (0, "2\n2\n")
    assert "ddp run: rank 0 (pid" in result.stderr and "signal 9" in result.stderr


def test_a_job_in_which_every_rank_fails_has_failed(jobs):
    assert jobs.run("run", "-n", 2, "--keep-going", *script("sys.exit(3)")).returncode == 3


def test_it_does_not_go_with_restarts(jobs):
    result = jobs.run("run", "-n", 2, "--keep-going", "--max-restarts", 1, "true")
    assert result.returncode == 2 and "--max-restarts" in result.stderr
