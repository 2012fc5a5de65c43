"""A block that rank 0 runs before the others."""

import contextlib
import math
from collections.abc import Iterator

from libddp._ext import Communicator

_LABEL = "rank 0 first"


@contextlib.contextmanager
def rank_zero_first(comm: Communicator) -> Iterator[None]:
    if comm.rank != 0:
        comm.barrier(timeout=math.inf, label=_LABEL)
        yield
        return
    try:
        yield
    except BaseException as error:
        comm.abort(f"its rank_zero_first block raised {type(error).__name__}: {error}")
        raise
    comm.barrier(label=_LABEL)
