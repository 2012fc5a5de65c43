"""A server for the parameter server and BytePS strategies."""

from __future__ import annotations

from typing import Self

from libddp import _ext
from libddp._errors import StateError
from libddp._records import ServerLoad


class Server:
    """Listens, and serves on a thread that needs no GIL, until it is closed or collected.

    `address` is "host:port", where port 0 takes a free one, or "@name" for this host's jobs; the
    default is a new name. `token` is the jobs' secret, by default LIBDDP_TOKEN.
    """

    def __init__(self, address: str | None = None, *, token: str | None = None) -> None:
        self._handle: object | None
        self._handle, self._address = _ext.server_create(address, token)

    @property
    def address(self) -> str:
        """For the workers' LIBDDP_SERVERS, or the `servers` of their Buckets."""
        return self._address

    def load(self) -> ServerLoad:
        """Its sets, traffic and memory."""
        if self._handle is None:
            raise StateError("This server is closed. Create a new one.")
        return _ext.server_load(self._handle)

    def close(self) -> None:
        """Stops it. Sets that still use it fail."""
        self._handle = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
