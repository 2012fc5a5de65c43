"""Hosts on one machine: network namespaces joined by veth pairs and bridges.

    with Cluster() as cluster:
        a, b = cluster.add_host("a"), cluster.add_host("b")
        cluster.connect("eth0", {a: ["10.1.0.1/24"], b: ["10.1.0.2/24"]})
        subprocess.run([*b.prefix, "ping", "-c1", "10.1.0.1"])
        b.cut("eth0")

Each host also has its own host name, /etc/hosts and /sys, and no way out of the cluster. Idle
processes hold the namespaces and end with their pipes, so nothing is left even after SIGKILL.
"""

import functools
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

SEARCH_PATH = os.environ.get("PATH", os.defpath) + ":/usr/sbin:/sbin"

# Bytes that a limited link lets through at once. With less than the kernel's largest packet, 64 KiB
# and its headers, the limiter would take a timer interrupt for every frame, and starve a rank.
LINK_ALLOWANCE = 96 * 1024


def shaping(device: str, megabits_per_second: int) -> str:
    shape = f"tbf rate {megabits_per_second}mbit burst {LINK_ALLOWANCE} latency 50ms"
    return f"tc qdisc replace dev {device} root {shape}"


class Namespace:
    def __init__(self, command: Sequence[str], enter: Sequence[str]) -> None:
        self._holder = subprocess.Popen(
            [*command, "sh", "-c", "echo && exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            text=True,
        )
        assert self._holder.stdout
        if not self._holder.stdout.readline():
            raise OSError(f"cannot make a namespace: {self._holder.communicate()[1].strip()}")
        self.pid = self._holder.pid
        # Put it before a command to run that command here, as the same process.
        self.prefix = [shutil.which("nsenter") or "nsenter", f"--target={self.pid}", *enter]

    def run(self, script: str) -> str:
        """Runs shell commands here, with the rights to change the network."""
        done = subprocess.run(
            [*self.prefix, "sh", "-ec", script],
            env=os.environ | {"PATH": SEARCH_PATH},
            capture_output=True,
            text=True,
            timeout=60,
        )
        if done.returncode:
            raise OSError(f"{script}: {done.stderr.strip()}")
        return done.stdout

    def close(self) -> None:
        self._holder.communicate()


class Host(Namespace):
    def __init__(self, name: str, switch: Namespace, enter: Sequence[str], folder: Path) -> None:
        make = [*switch.prefix, "unshare", "--net", "--uts", "--mount"]
        super().__init__(make, [*enter, "--uts", "--mount", "--wd=."])
        self.name = name
        self._switch = switch
        self._names = folder / f"{name}.hosts"
        self._names.write_text("127.0.0.1 localhost\n")

    def add_name(self, name: str, address: str) -> None:
        """Takes effect at once, also in running processes."""
        with self._names.open("a") as file:
            file.write(f"{address} {name}\n")

    def cut(self, interface: str) -> None:
        """Packets vanish in both directions, while the interface stays up."""
        self._switch.run(f"ip link set dev {self.name}-{interface} nomaster")

    def mend(self, interface: str) -> None:
        self._switch.run(f"ip link set dev {self.name}-{interface} master {interface}")

    def limit(self, interface: str, megabits_per_second: int) -> None:
        """Limits what this host sends."""
        self.run(shaping(interface, megabits_per_second))

    def limit_incoming(self, interface: str, megabits_per_second: int) -> None:
        self._switch.run(shaping(f"{self.name}-{interface}", megabits_per_second))

    def _furnish(self, nsswitch: Path) -> None:
        self.run(
            f"hostname {self.name}; ip link set lo up; mount -t sysfs none /sys\n"
            f"mount --bind {shlex.quote(str(self._names))} /etc/hosts\n"
            f"mount --bind {shlex.quote(str(nsswitch))} /etc/nsswitch.conf"
        )


class Cluster:
    """Raises OSError where namespaces are not allowed.

    `switch` has a bridge for each network, whose port for a host is named HOST-NETWORK.
    """

    def __init__(self) -> None:
        self._enter = ["--net", "--user", "--preserve-credentials"]
        try:
            self.switch = Namespace(["unshare", "--net", "--map-root-user"], self._enter)
        except OSError:  # root needs no user namespace
            self._enter = ["--net"]
            self.switch = Namespace(["unshare", "--net"], self._enter)
        self._folder = Path(tempfile.mkdtemp(prefix="libddp-hosts-"))
        (self._folder / "nsswitch").write_text("passwd: files\ngroup: files\nhosts: files\n")
        self._networks: set[str] = set()
        self.hosts: list[Host] = []

    def add_host(self, name: str) -> Host:
        host = Host(name, self.switch, self._enter, self._folder)
        self.hosts.append(host)
        host._furnish(self._folder / "nsswitch")
        return host

    def connect(self, network: str, members: Mapping[Host, Sequence[str]]) -> None:
        """Gives each host an interface named as the network, with these addresses.

        A host's name and the network's have at most 14 characters together.
        """
        if network not in self._networks:
            self.switch.run(f"ip link add name {network} up type bridge mcast_snooping 0")
            self._networks.add(network)
        for host, addresses in members.items():
            self.switch.run(
                f"ip link add name {host.name}-{network} up master {network} "
                f"type veth peer name {network} netns {host.pid}"
            )
            commands = [
                f"ip address add {address} dev {network} {'nodad' * (':' in address)}"
                for address in addresses
            ]
            host.run("\n".join([*commands, f"ip link set dev {network} up"]))
        # The kernel may take a second to report a new link as running, which UCX requires.
        for host in members:
            host.run(f"until ip link show dev {network} | grep -q 'state UP'; do sleep 0.01; done")

    def close(self) -> None:
        for namespace in (*self.hosts, self.switch):
            namespace.close()
        shutil.rmtree(self._folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@functools.cache
def obstacle() -> str | None:
    """Why no cluster can be built here, or None if one can."""
    try:
        with Cluster() as cluster:
            host = cluster.add_host("a")
            cluster.connect("eth0", {host: ["10.1.0.1/24", "fd00::1/64"]})
            host.limit("eth0", 1)
            host.run("ss -t; ip rule add dport 1 blackhole")
    except OSError as error:
        return str(error)
    return None
