"""The operator of a worker's process, and what the driver asks of it."""

from collections.abc import Callable
from typing import Any

import libddp.trainer
from libddp.trainer import Config, Operator, checkpoint
from libddp.trainer._randomness import random_state, set_random_state

_operators: list[Operator] = []


def set_up(kind: Callable[[Any], Operator], config: Any) -> None:
    close()
    libddp.trainer.init(config if isinstance(config, Config) else None)
    _operators.append(kind(config))


def close() -> None:
    while _operators:
        _operators.pop().close()


def call(method: str, *args: Any) -> Any:
    """All ranks have the same result, so only one sends it."""
    (operator,) = _operators
    result = getattr(operator, method)(*args)
    return result if operator.comm.rank == 0 else None


def apply(function: Callable[..., Any], *args: Any) -> Any:
    return function(_operators[0], *args)


def take_snapshot() -> tuple[bytes | None, bytes]:
    """The state of the whole job, from rank 0, and this rank's own."""
    whole = call("state_dict")
    return whole and checkpoint.dumps(whole), checkpoint.dumps(random_state())


def restore_snapshot(whole: bytes, own: list[bytes]) -> None:
    call("load_state_dict", checkpoint.loads(whole))
    set_random_state(checkpoint.loads(own[libddp.world().rank]))
