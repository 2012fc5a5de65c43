"""A real Slurm of one node, in namespaces of its own: no packet and no process can leave it."""

import functools
import os
import subprocess
import time

from namespaces import SEARCH_PATH, Namespace

CONFIG = """ClusterName=test
SlurmctldHost=node(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
MessageTimeout=60
NodeName=node NodeAddr=127.0.0.1 CPUs=8
PartitionName=all Nodes=node Default=YES State=UP
"""

# Slurm looks up no address at all on a host whose only one is 127.0.0.1.
START = """export PATH="$2"
cd "$1"
hostname node
ip link set lo up
ip address add 10.1.0.1/32 dev lo
munged -F -f --socket="$1/munge" --key-file=key --pid-file=munged.pid --seed-file=seed \\
    >munged.log 2>&1 &
until [ -S munge ]; do sleep 0.05; done
slurmctld -D -i >slurmctld.log 2>&1 &
until [ -e state/clustername ]; do sleep 0.05; done
slurmd -D -N node >slurmd.log 2>&1 &
shift 2
exec "$@"
"""
UNSHARE = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]


@functools.cache
def obstacle():
    """Why Slurm cannot start here, or None."""
    if os.geteuid():
        return "Slurm's daemons need root"
    return subprocess.run([*UNSHARE, "true"], capture_output=True, text=True).stderr or None


class Slurm:
    """`prefix` goes before a command that is to run on the node."""

    def __init__(self, folder):
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
        (folder / "key").write_bytes(os.urandom(64))
        (folder / "key").chmod(0o600)
        self._folder = folder
        setting = ["env", f"SLURM_CONF={folder}/slurm.conf"]
        start = [*UNSHARE, *setting, "timeout", "900", "sh", "-ec", START, "-", folder, SEARCH_PATH]
        # The holder is outside the namespace of processes, which its children enter.
        self._node = Namespace(start, ["--net", "--uts", "--mount"])
        own = f"--pid=/proc/{self._node.pid}/ns/pid_for_children"
        self.prefix = [*self._node.prefix, own, f"--wd={folder}", *setting]

    def ask(self, *command):
        return subprocess.check_output([*self.prefix, *command], text=True, timeout=100).strip()

    def wait_until(self, condition):
        deadline = time.monotonic() + 200
        while not condition():
            assert time.monotonic() < deadline, f"see the logs in {self._folder}"
            time.sleep(0.2)

    def close(self):
        self._node.close()
