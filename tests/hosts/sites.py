"""Starts jobs on hosts, and checks what their ranks report."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import namespaces

PATIENCE = 100
RANK_PROGRAM = Path(__file__).with_name("host_rank.py")
INHERITED = re.compile(r"RANK|WORLD_|LOCAL_|MASTER_|TORCHELASTIC_|SLURM_|PMI|O?MPI_|LIBDDP_TOKEN")


def obstacle():
    """Why hosts must be pretended, or None."""
    if os.environ.get("DDP_TEST_LOOPBACK"):
        return "DDP_TEST_LOOPBACK is set"
    return namespaces.obstacle()


class PretendedHost:
    """Stands in for a namespace. LIBDDP_HOST_RANKS makes its ranks talk over loopback."""

    prefix = ()
    name = socket.gethostname()


def plain_hosts(cluster, names, prefix="10.1.0.", bits=24):
    """On one network, eth0, with addresses that count from 1."""
    hosts = [cluster.add_host(name) for name in names]
    cluster.connect("eth0", {host: [f"{prefix}{n}/{bits}"] for n, host in enumerate(hosts, 1)})
    return hosts


def listeners(host):
    """The TCP listeners of a namespace, as (address, port)."""
    rows = (line.split()[3].rpartition(":") for line in host.run("ss -Hltn").splitlines())
    return [(address, int(port)) for address, _, port in rows]


def bytes_sent(host, interface):
    return int(host.run(f"cat /sys/class/net/{interface}/statistics/tx_bytes"))


class Job:
    """The processes of one job, whose ranks report in one folder."""

    def __init__(self, ddp, folder):
        self.ddp, self.folder, self.processes = ddp, folder, []

    def program(self, *options):
        return [sys.executable, RANK_PROGRAM, self.folder, *options]

    def start(self, host, command, local_ranks=1, **variables):
        environment = {name: text for name, text in os.environ.items() if not INHERITED.match(name)}
        environment |= {"LIBDDP_TIMEOUT": 60, "OMP_NUM_THREADS": 1, "TMPDIR": self.folder}
        if isinstance(host, PretendedHost):
            environment |= {"LIBDDP_HOST_RANKS": local_ranks, "LIBDDP_INTERFACE": "lo"}
        log = self.folder / f"{len(self.processes)}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [str(word) for word in (*host.prefix, *command)],
                env={name: str(text) for name, text in (environment | variables).items()},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        process.output = log.read_text
        self.processes.append(process)
        return process

    def start_rank(self, host, rank, size, *options, **variables):
        """As by hand. The job's name stands for the parent that such ranks have in common."""
        variables = {"RANK": rank, "WORLD_SIZE": size, "LIBDDP_JOB": self.folder} | variables
        return self.start(host, self.program(*options), **variables)

    def start_node(self, host, ranks, node, nodes, address, *command, **variables):
        options = ["-n", ranks, "--nnodes", nodes, "--node-rank", node, "--address", address]
        command = [self.ddp, "run", *options, *(command or self.program())]
        return self.start(host, command, ranks, **variables)

    def start_nodes(self, layout, address, *command, **variables):
        """`layout` has a host and its number of ranks for each node."""
        return [
            self.start_node(host, ranks, node, len(layout), address, *command, **variables)
            for node, (host, ranks) in enumerate(layout)
        ]

    def codes(self):
        return [process.wait(PATIENCE) for process in self.processes]

    def reports(self):
        return [json.loads(path.read_text()) for path in self.folder.glob("*.json")]

    def release(self):
        (self.folder / "release").touch()

    def assert_ran_on(self, hosts):
        """`hosts` has each rank's. All must have exchanged data with exactly these processes."""
        assert set(self.codes()) == {0}
        assert [report["message"] for report in self.reports() if "error" in report] == []
        reports = sorted(self.reports(), key=lambda report: report["rank"])
        assert [report["name"] for report in reports] == [host.name for host in hosts]
        numbers = [list(dict.fromkeys(hosts)).index(host) for host in hosts]
        for report in reports:
            assert report["pids"] == [each["pid"] for each in reports]
            assert report["hosts"] == numbers
        return reports

    def assert_all_fail(self, error, *parts):
        assert set(self.codes()) == {0}
        assert [report.get("error") for report in self.reports()] == [error] * len(self.processes)
        for report in self.reports():
            assert [part for part in parts if part not in report["message"]] == [], report[
                "message"
            ]

    def stop(self):
        for process in self.processes:
            # SIGTERM first: torchrun passes it on to ranks that have sessions of their own.
            for number in (signal.SIGTERM, signal.SIGKILL):
                if process.poll() is None:
                    os.killpg(process.pid, number)
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(10)
            print(f"---- {' '.join(process.args)}\n{process.output()}")
