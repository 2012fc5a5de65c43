"""`ddp run` under an interactive shell on a terminal."""

import fcntl
import os
import select
import shlex
import signal
import termios

import pytest
from cli_jobs import PATIENCE, is_gone, script, state_of
from shared_support import eventually


class Terminal:
    def __init__(self, jobs):
        def take_terminal():
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTSTP):
                signal.signal(number, signal.SIG_DFL)

        self.jobs, self.unread = jobs, b""
        self.fd, far = os.openpty()
        jobs.start(
            command=["bash", "--norc", "--noprofile", "--noediting", "-i"],
            env={"PS1": "shell> ", "HISTFILE": ""},
            preexec_fn=take_terminal,
            **dict.fromkeys(("stdin", "stdout", "stderr"), far),
        )
        os.close(far)
        self.expect("shell> ")

    def type(self, text):
        os.write(self.fd, text.encode())

    def run(self, options, source, then=""):
        *python, code = script(source)
        (self.jobs.folder / "program").write_text(code)
        command = [self.jobs.ddp, "run", "-n", "2", *options, python[0], "-S", "program"]
        self.type(f"{shlex.join(command)}{then}\n")
        return [self.jobs.pid("rank0"), self.jobs.pid("rank1")]

    def expect(self, text):
        while text.encode() not in self.unread:
            assert select.select([self.fd], [], [], PATIENCE)[0], f"{text!r} not in {self.unread}"
            self.unread += os.read(self.fd, 4096)
        self.unread = self.unread.partition(text.encode())[2]


@pytest.fixture
def terminal(jobs):
    opened = Terminal(jobs)
    yield opened
    os.close(opened.fd)


@pytest.mark.parametrize("options", [[], ["--tag"]])
def test_rank_0_can_prompt_and_the_job_can_be_suspended(terminal, options):
    source = """
        announce(f"rank{rank}")
        if rank == 0:
            print(input("name? ").upper())
        else:
            await_exit("rank0")
    """
    pids = terminal.run(options, source)
    terminal.expect("name? ")
    terminal.type("\x1a")
    terminal.expect("Stopped")
    eventually(lambda: all(state_of(pid) == "T" for pid in pids))
    terminal.type("fg; echo code $?\n")
    eventually(lambda: all(state_of(pid) != "T" for pid in pids))
    terminal.type("ada\n")
    terminal.expect("ADA")
    terminal.expect("code 0")


def test_ctrl_c_reaches_each_rank_once(terminal):
    source = """
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        announce(f"rank{rank}")
        signal.sigwait({signal.SIGINT})
        sys.exit(9 if signal.sigtimedwait({signal.SIGINT}, 0.5) else 0)
    """
    terminal.run([], source, then="; echo code $?")
    terminal.type("\x03")
    terminal.expect("code 0")


def test_ctrl_c_ends_the_job_and_the_shells_command_line(terminal):
    pids = terminal.run([], "announce(f'rank{rank}'); time.sleep(300)", then="; touch next")
    terminal.type("\x03")
    terminal.expect("shell> ")
    assert all(map(is_gone, pids)) and not (terminal.jobs.folder / "next").exists()
