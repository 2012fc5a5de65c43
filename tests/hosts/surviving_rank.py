"""`surviving_rank.py FOLDER`: sums until the folder has a file "release", shrinking on a failure.

After a failure it does not shrink while the folder has a file "wait-HOSTNAME".
"""

import socket
import time
from array import array

from host_rank import FOLDER, report, write

import libddp


def sum_until_released(comm):
    while True:
        values = array("i", [(FOLDER / "release").exists(), *[1] * 50_000])
        comm.alltoall(array("i", [0] * comm.size), array("i", [0] * comm.size))
        comm.allreduce(values)
        assert values[-1] == comm.size
        write(FOLDER / f"size-{comm.job_rank(comm.rank)}", str(comm.size).encode())
        if values[0]:
            return
        time.sleep(0.02)


def main():
    comm = libddp.Communicator()
    facts = {"rank": comm.rank, "failures": []}
    while True:
        try:
            sum_until_released(comm)
            return report(**facts, members=[comm.job_rank(rank) for rank in range(comm.size)])
        except libddp.PeerLostError as error:
            facts["failures"].append({"culprit": comm.failure().rank, "message": str(error)})
        while (FOLDER / f"wait-{socket.gethostname()}").exists():
            time.sleep(0.02)
        try:
            comm, _ = comm.shrink()
        except libddp.ExcludedError as error:
            return report(**facts, excluded=str(error))


if __name__ == "__main__":
    main()
