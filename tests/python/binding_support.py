"""What several test files of the binding share."""

import os
import re
import subprocess
import sys
import textwrap


def is_exported(data: bytearray):
    try:
        data.append(0)
    except BufferError:
        return True
    data.pop()
    return False


def run_python(source, *launcher, **env):
    """Runs a program to its real end, which the forked ranks of run_ranks do not reach."""
    return subprocess.run(
        [*launcher, sys.executable, "-X", "dev", "-c", textwrap.dedent(source)],
        env={**os.environ, "OMP_NUM_THREADS": "1", **env},
        capture_output=True,
        text=True,
        timeout=60,
        start_new_session=True,
    )


def without_last_operations(errors):
    """Work that is cut off fails its communicator, which logs the last operations."""
    return re.sub(r"A communicator of rank \d has failed.*\n(  \w.*\n)*", "", errors)
