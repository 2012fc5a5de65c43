"""What the strategies of every framework do alike."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from libddp import Communicator, StepCancelled
from libddp._strategies import StrategyName

from ._config import Config
from ._loader import Loader
from ._messages import largest
from ._operator import MicroBatch, Operator


def strategy_and_staleness(settings: Config, *, is_on_cpu: bool) -> tuple[StrategyName, int | None]:
    """The adapters' arguments for any strategy but the pipeline."""
    name = settings.strategy
    assert name != "pipeline"
    if name == "sharded" and settings.sharded.stage == 2 and is_on_cpu:  # a GPU has only stage 1
        return "sharded_gradients", 0
    return name, settings.parameter_server.bound if name == "parameter_server" else 0


def deal_by_replica(loader: Iterable[Any], replica: int, replicas: int) -> None:
    """All stages of a pipeline's replica need the same batches."""
    if isinstance(loader, Loader):
        loader.set_replica(replica, replicas)


def pipeline_calls(operator: Operator, batches: Sequence[MicroBatch]) -> list[tuple[Any, bool]]:
    """Collective. The batch of each call in a step, or None, and whether the step goes on."""
    count = 1
    if operator.accumulation_steps > 1:
        count = max(1, largest(operator.comm, "libddp.trainer batches", len(batches)))
    padded = [part.batch for part in batches] + [None] * (count - len(batches))
    return [(batch, number < count) for number, batch in enumerate(padded, 1)]


@contextlib.contextmanager
def waiting_for_the_cause(comm: Communicator) -> Iterator[None]:
    """The stage that raised prints its traceback, and then its abort ends the barrier."""
    try:
        yield
    except StepCancelled:
        comm.barrier()
        raise
