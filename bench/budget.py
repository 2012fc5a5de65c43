"""Deals a run's seconds to its parts."""

import time
from collections.abc import Iterator, Sequence

# In proportion to the work that each has. The parts that cannot be shortened count with a guess.
WEIGHTS = {
    "allreduce": 190,
    "collectives": 190,
    "hosts": 140,
    "limited": 80,
    "4-ranks": 55,
    "8-ranks": 75,
    "startup": 45,
    "footprint": 30,
    "step": 55,
    "memory": 40,
}
OTHER_WEIGHT = 30


def shares(parts: Sequence[str], seconds: float) -> Iterator[tuple[str, float]]:
    """What a part leaves over or overspends is spread over those after it."""
    deadline = time.monotonic() + seconds
    weights = [WEIGHTS.get(part, OTHER_WEIGHT) for part in parts]
    for index, part in enumerate(parts):
        yield part, (deadline - time.monotonic()) * weights[index] / sum(weights[index:])
