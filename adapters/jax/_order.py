"""Program order: one ordered effect for all communicators, and waiting for it."""

import re

import jax

import libddp

from . import _internals


class _Order(_internals.Effect):
    def __repr__(self) -> str:  # JAX prints it when it refuses a program for several devices
        return "libddp.jax (one device for each process; in a mesh, use jax.lax's collectives)"


class _NeedsToken(_internals.Effect):
    """A program that was compiled ahead of time is called without its token from the second time
    on, unless it also has an effect that is not ordered."""


_internals.declare(_Order, is_ordered=True)
_internals.declare(_NeedsToken, is_ordered=False)
ORDER = _Order()
_internals.pass_token_directly(ORDER)
EFFECTS = frozenset({ORDER, _NeedsToken()})

_MESSAGE = re.compile(r"libddp: (.*) \[DDP_ERROR_(\w+)\]", re.DOTALL)
_ERRORS = {kind.__name__.upper(): kind for kind in libddp.Error.__subclasses__()}
_ERRORS["SYSTEMERROR"] = libddp.SystemCallError


def translated(error: Exception) -> Exception:
    """libddp's own exception for one of XLA's that carries its message."""
    found = _MESSAGE.search(str(error))
    if not found:
        return error
    return _ERRORS.get(found[2].replace("_", "") + "ERROR", libddp.Error)(found[1])


def settle() -> Exception | None:
    """Waits for this thread's calls. Returns their failure, which later calls do not inherit."""
    token = _internals.pending_token(ORDER)
    if token is None:
        return None
    failure = None
    try:
        token.block_until_ready()
    except jax.errors.JaxRuntimeError as error:
        failure = translated(error)
    _internals.forget_token(ORDER, failure is not None)
    return failure


def is_pending() -> bool:
    token = _internals.pending_token(ORDER)
    return token is not None and not _internals.is_ready(token)
