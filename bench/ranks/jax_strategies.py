"""Times the reduction and an AdamW update in one jit call, for each strategy in turns.

Arguments: the number of parameters, and of rounds.
"""

import statistics
import sys
import time
from typing import Any

import jax
import numpy as np
import optax

import libddp.jax
from libddp.jax.optax import adamw, distributed

LEAVES = 50
CASES: dict[str, Any] = {
    "allreduce/optax": optax.adamw,
    "sharded/optax": optax.adamw,
    "sharded/built-in": adamw,
    "parameter_server/built-in": adamw,
    "byteps/optax": optax.adamw,
}


class Run:
    def __init__(self, case: str, gradients: list[jax.Array]) -> None:
        strategy: Any = case.partition("/")[0]
        optimizer = distributed(CASES[case](1e-3), strategy=strategy)
        self.gradients, self.params = gradients, [gradient * 0 + 1 for gradient in gradients]
        self.state = optimizer.init(self.params)

        def update(params: Any, state: Any, gradients: Any) -> Any:
            updates, state = optimizer.update(gradients, state, params)
            return optax.apply_updates(params, updates), state

        self.update = jax.jit(update, donate_argnums=(0, 1))

    def seconds_for_a_step(self) -> float:
        """The slower rank's."""
        world = libddp.jax.world()
        world.barrier()
        start = time.perf_counter()
        found = self.update(self.params, self.state, self.gradients)
        self.params, self.state = jax.block_until_ready(found)
        seconds = np.array([time.perf_counter() - start])
        world.allreduce(seconds, "max")
        return float(seconds[0])


def main(count: int, rounds: int) -> None:
    rank = libddp.jax.world().rank
    values = np.random.default_rng(rank).standard_normal(count, np.float32) + 4
    gradients = jax.device_put(np.array_split(values, LEAVES))
    runs = {case: Run(case, gradients) for case in CASES}
    times = [{case: run.seconds_for_a_step() for case, run in runs.items()} for _ in range(rounds)]
    for case, run in runs.items():
        for ours, theirs in zip(run.params, runs["allreduce/optax"].params, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5, err_msg=case)
        if rank == 0:
            print(f"seconds/{case}", statistics.median(each[case] for each in times[1:]))
    if rank == 0:
        for case in ("allreduce/optax", "sharded/optax"):
            print(f"bytes/{case}", sum(x.nbytes for x in jax.tree.leaves(runs[case].state)))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
