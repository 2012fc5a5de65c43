"""A contender's running ranks, which time one case at a time and sleep in between."""

import os
import select
import signal
import socket
import struct
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Self

from bench.contenders import Contender
from bench.timings import Burst, Case
from bench.workshop import ROOT, BenchError, environment

START_SECONDS, END_SECONDS = 180, 5
SPARSE_BYTES = 1 << 40


class WrongResult(BenchError):
    pass


class Refusal(Exception):
    """The library has no such operation."""


@dataclass(frozen=True)
class Turn:
    bursts: list[Burst]
    peak_bytes: float  # that the largest rank has added since its start, besides the buffers


class Job:
    def __init__(self, contender: Contender, ranks: int, cpu_pair: str) -> None:
        self._connections: dict[int, socket.socket] = {}
        self._pidfds: list[int] = []
        with ExitStack() as undo, tempfile.TemporaryDirectory(prefix="bench-") as folder:
            self._log = undo.enter_context(tempfile.TemporaryFile())
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(path := f"{folder}/orders")
                listener.listen()
                start = time.monotonic()
                self._launch(contender, [contender.setup, path, str(ranks), cpu_pair])
                undo.callback(self._end)
                while len(self._connections) < ranks:
                    self._wait_for(listener, start + START_SECONDS)
                    self._admit(listener.accept()[0])
            self._share_memory()
            self.seconds_to_join = float(self._answer(start + START_SECONDS).split()[1])
            self.seconds_to_start = time.monotonic() - start
            self._undo = undo.pop_all()

    def _launch(self, contender: Contender, arguments: list[str]) -> None:
        try:
            self._launcher = subprocess.Popen(
                [*contender.command, *arguments],
                cwd=ROOT,
                env=environment(contender.variables),
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
            )
        except OSError as error:
            raise BenchError(f"Cannot run {contender.command[0]}: {error.strerror}.") from None

    def _admit(self, connection: socket.socket) -> None:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        with suppress(ProcessLookupError):
            self._pidfds.append(os.pidfd_open(struct.unpack("3i", credentials)[0]))
        if not (rank := connection.recv(16)):
            connection.close()
            raise self._failure("It ended")
        self._connections[int(rank)] = connection

    def _share_memory(self) -> None:
        with open(os.memfd_create("bench"), "wb") as memory:
            memory.truncate(SPARSE_BYTES)
            for connection in self._connections.values():
                with suppress(ConnectionError):  # the missing answer will tell
                    socket.send_fds(connection, [b"m"], [memory.fileno()])

    def _failure(self, what: str) -> BenchError:
        self._end()
        self._log.seek(0)
        output = self._log.read(4000).decode(errors="replace").strip()
        return BenchError(f"{what}. {output}".strip())

    def _wait_for(self, source: socket.socket, deadline: float) -> None:
        watcher = select.poll()
        for descriptor in (source.fileno(), *self._pidfds):
            watcher.register(descriptor, select.POLLIN)
        while not (ready := watcher.poll(500)) and self._launcher.poll() is None:
            if time.monotonic() > deadline:
                raise self._failure("It did not answer in time")
        if source.fileno() not in dict(ready):
            raise self._failure("It ended")

    def _answer(self, deadline: float) -> str:
        line = b""
        while not line.endswith(b"\n"):
            self._wait_for(self._connections[0], deadline)
            try:
                more = self._connections[0].recv(1024)
            except ConnectionError:
                more = b""
            if not more:
                raise self._failure("It ended")
            line += more
        return line.decode().strip()

    def time(self, case: Case, seconds: float, timeout: float, pause: float = 0) -> Turn:
        """Calls for about that long, and four times at least. After a failure the job is over."""
        for connection in self._connections.values():
            with suppress(ConnectionError):
                connection.sendall(f"{case} {seconds:.6f} {pause:.6f}\n".encode())
        verdict, _, rest = self._answer(time.monotonic() + timeout).partition(" ")
        if verdict == "refused":
            raise Refusal(rest)
        if verdict == "wrong":
            raise WrongResult("The result is wrong.")
        peak, *values = map(float, rest.split())
        return Turn([Burst(*values[at : at + 3]) for at in range(0, len(values), 3)], peak)

    def _end(self) -> None:
        """Ranks first: killing only an MPI launcher would leave them spinning."""
        while self._pidfds:
            pidfd = self._pidfds.pop()
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(pidfd, signal.SIGKILL)
            os.close(pidfd)
        while self._connections:
            self._connections.popitem()[1].close()
        self._launcher.terminate()
        try:
            self._launcher.wait(END_SECONDS)
        except subprocess.TimeoutExpired:
            self._launcher.kill()
            self._launcher.wait()

    def dismiss(self) -> None:
        """Lets the ranks end, without waiting for them."""
        for connection in self._connections.values():
            connection.close()

    def close(self) -> None:
        self.dismiss()
        with self._undo, suppress(subprocess.TimeoutExpired):
            self._launcher.wait(END_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
