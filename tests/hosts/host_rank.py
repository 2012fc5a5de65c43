"""What runs on the hosts: `host_rank.py FOLDER [OPTION...]`. Each process writes one report.

store   meet through files in the folder
stale   before any restart, rank 0 fails and rank 1 tries to join its successor
hold    after the report, stay until the folder has a file named "release"
"""

import json
import os
import re
import socket
import sys
import time
from array import array
from pathlib import Path

import libddp

FOLDER, OPTIONS = Path(sys.argv[1]), sys.argv[2:]


def write(path, content):
    draft = FOLDER / f"{os.getpid()}.draft"
    draft.write_bytes(content)
    draft.rename(path)


class FileStore:
    def path(self, key):
        return FOLDER / key.replace("/", ".")

    def set(self, key, value):
        write(self.path(key), value)

    def check(self, keys):
        return all(self.path(key).exists() for key in keys)

    def get(self, key):
        return self.path(key).read_bytes()


def report(**facts):
    telling = re.compile("RANK|WORLD_SIZE|^MASTER_|^LIBDDP_|RESTART_COUNT")
    variables = {name: text for name, text in os.environ.items() if telling.search(name)}
    facts |= {"pid": os.getpid(), "name": socket.gethostname(), "environment": variables}
    write(FOLDER / f"{os.getpid()}.json", json.dumps(facts).encode())


def exchange(comm):
    """Every pair of ranks talks, and a large sum takes the path for large messages."""
    pids = array("q", [0] * comm.size)
    comm.alltoall(array("q", [os.getpid()] * comm.size), pids)
    values = array("i", [comm.rank + 1]) * 200_000
    comm.allreduce(values)
    assert values == array("i", [comm.size * (comm.size + 1) // 2]) * len(values)
    hosts = [comm.host(rank) for rank in range(comm.size)]
    return {"rank": comm.rank, "pids": list(pids), "hosts": hosts}


def outstay_restart():
    with libddp.Communicator() as comm:
        if comm.rank == 0:
            sys.exit(3)
    while not (FOLDER / "restarted").exists():
        time.sleep(0.02)
    libddp.Communicator(timeout=1.5)


def main():
    if "stale" in OPTIONS and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        outstay_restart()
    (FOLDER / "restarted").touch()
    try:
        with libddp.Communicator(store=FileStore() if "store" in OPTIONS else None) as comm:
            report(**exchange(comm))
            while "hold" in OPTIONS and not (FOLDER / "release").exists():
                time.sleep(0.02)
            comm.barrier()
    except libddp.Error as error:
        report(error=type(error).__name__, message=str(error))


if __name__ == "__main__":
    main()
