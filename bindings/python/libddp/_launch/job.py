"""One `ddp run`, from its start to the end of its last process."""

import codecs
import os
import selectors
import signal
import subprocess
import sys

# With PR_SET_PDEATHSIG, the job ends even if the caller is killed, as when a notebook restarts.
_DDP = """import ctypes, os, signal, sys, _libddp_command
ctypes.CDLL(None).prctl(1, ctypes.c_ulong(signal.SIGTERM))
if os.getppid() == int(sys.argv.pop(1)):
    _libddp_command.main()
"""


def run_job(arguments: list[str]) -> int:
    """Returns the exit code of `ddp run`."""
    # A notebook shows what goes through sys.stdout, which is then not the process's own.
    is_relayed = sys.stdout is not sys.__stdout__ or sys.stderr is not sys.__stderr__
    output = subprocess.PIPE if is_relayed else None
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    with subprocess.Popen(
        [sys.executable, "-P", "-c", _DDP, str(os.getpid()), "run", *arguments],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        env={"PYTHONUNBUFFERED": "1", **os.environ} if is_relayed else None,
    ) as job:
        try:
            return _follow(job)
        except BaseException as error:
            try:
                is_ctrl_c = isinstance(error, KeyboardInterrupt)
                job.send_signal(signal.SIGINT if is_ctrl_c else signal.SIGTERM)
                _follow(job)
            finally:
                job.kill()  # a second Ctrl-C does not wait
                job.wait()
            raise


def _follow(job: subprocess.Popen[bytes]) -> int:
    with selectors.DefaultSelector() as pipes:
        for pipe, stream in ((job.stdout, sys.stdout), (job.stderr, sys.stderr)):
            if pipe:
                decoder = codecs.getincrementaldecoder("utf-8")("replace")
                pipes.register(pipe, selectors.EVENT_READ, (decoder, stream))
        while pipes.get_map():
            for key, _ in pipes.select():
                decoder, stream = key.data
                data = os.read(key.fd, 1 << 16)
                if stream:
                    stream.write(decoder.decode(data, final=not data))
                    stream.flush()
                if not data:
                    pipes.unregister(key.fileobj)
    return job.wait()
