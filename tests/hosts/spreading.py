"""Spreads the ranks of run_ranks over hosts. nsenter would have to import their framework anew."""

import contextlib
import ctypes
import functools
import os

import namespaces
from sites import obstacle, plain_hosts


@contextlib.contextmanager
def spread(hosts):
    """`hosts` has a letter for each rank, as in "aab". Gives what each calls first, and `env`.

    Without namespaces the hosts are pretended, and their ranks talk over loopback.
    """
    if len(set(hosts)) == 1:
        yield functools.partial(enter, None), {}
    elif obstacle():
        variables = {"LIBDDP_HOST_RANKS": hosts.count(hosts[0]), "LIBDDP_INTERFACE": "lo"}
        yield functools.partial(enter, None), variables
    else:
        with namespaces.Cluster() as cluster:
            made = {host.name: host for host in plain_hosts(cluster, dict.fromkeys(hosts))}
            variables = {"MASTER_ADDR": "10.1.0.1", "LOCAL_RANK": None, "LOCAL_WORLD_SIZE": None}
            yield functools.partial(enter, [made[name].pid for name in hosts]), variables


def enter(pids):
    if pids is None:
        return
    pid, kinds = pids[int(os.environ["RANK"])], ["user", "net", "uts", "mnt"]
    if os.readlink(f"/proc/{pid}/ns/user") == os.readlink("/proc/self/ns/user"):
        kinds.remove("user")
    for descriptor in [os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in kinds]:
        assert ctypes.CDLL(None).setns(descriptor, 0) == 0
        os.close(descriptor)
