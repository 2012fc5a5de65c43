"""What runs in Ray's processes."""

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import libddp
from libddp._blame import Raised
from libddp._ext import shut_down
from libddp._world import has_failed
from ray import cloudpickle

from ._environment import Site, find_site, set_variables


class Failed(NamedTuple):
    """Returned, not raised: Ray would drop the chain of causes, and exit on SystemExit."""

    raised: Raised
    pickled: bytes
    broke_the_job: bool

    def exception(self) -> Exception:
        original = None
        with contextlib.suppress(Exception):
            original = cloudpickle.loads(self.pickled)
        return self.raised.as_exception(original)


class Worker:
    def site(self) -> Site:
        return find_site()

    def enter(self, variables: Mapping[str, str]) -> None:
        set_variables(variables)

    def call(self, pickled: bytes) -> bytes | Failed:
        """Pickled here, since arrays from Ray's object store are read-only."""
        try:
            function, args = cloudpickle.loads(pickled)
            try:
                result = function(*args)
            except SystemExit as request:
                if request.code:
                    raise
                result = None
            return _pickle(result)
        except (Exception, SystemExit) as error:
            raised, pickled = Raised.of(error, int(os.environ["RANK"])), b""
            with contextlib.suppress(Exception):  # not every exception can be pickled
                pickled = _pickle(error)
            return Failed(raised, pickled, has_failed())

    def leave(self, last: Callable[[], None]) -> None:
        """Ray runs no exit handler in an actor that it kills."""
        last()
        shut_down()


class Server:
    def site(self) -> Site:
        return find_site()

    def serve(self, variables: Mapping[str, str]) -> str:
        set_variables(variables)
        ip = find_site().ip
        self._server = libddp.Server(f"[{ip}]:0" if ":" in ip else f"{ip}:0")
        return self._server.address


def _pickle(value: Any) -> bytes:
    return cloudpickle.dumps(value)  # type: ignore[no-any-return, no-untyped-call]
