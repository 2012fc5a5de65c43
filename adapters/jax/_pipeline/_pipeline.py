"""The Pipeline class."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from libddp import ArgumentError, Communicator, StateError, Statistics
from libddp.pipeline import Schedule
from libddp.pipeline._grid import Grid, agree, check_stages
from libddp.pipeline._runner import Batch, Runner, Tally, check_settings, count_rows

from .. import _internals
from .._average import clipping
from .._calls import wide
from .._collectives import psum
from .._gradients import average_gradients
from .._jit import jit
from .._primitive import digest
from .._teams import synchronize, world
from ._layers import Params, check_shapes, read_stages
from ._parcels import HostAllocator, pack
from ._passes import JaxPasses, LossFunction, Stage
from ._trees import Trees, share, stages_by_name


class Pipeline:
    """Trains a sequential model whose layers are spread over the ranks.

    Every rank describes the whole model and makes the same calls, outside of `jit`: the pipeline
    compiles each pass itself. Ranks beyond the number of stages form further replicas of the
    pipeline, which train data-parallel.

    Args:
        model: What `split_sequential` takes, or what it gives.
        params: The whole model's, by the layers' names. Only their shapes are read.
        loss_fn: `loss_fn(outputs, targets)` gives a micro-batch's mean loss. If that is no mean
            over its samples, it returns `(loss, weight)`, such as with the number of tokens.
        micro_batches: A batch is cut into at most that many.
        stages: The default is one for each rank.
        schedule: "1f1b" or "gpipe".
        sample: Inputs with which to check now that the stages fit each other.
        comm: The default is `libddp.jax.world()`.

    Attributes:
        stage, stages, replica, replicas: This rank's place. Deal the data out by replica.
        stage_comm: The stages of this replica.
        replica_comm: The replicas of this stage.
        last_weight: The samples or tokens behind the last loss, over all replicas.
        last_norm: The whole gradient's norm before the last clipping.
    """

    def __init__(
        self,
        model: Any,
        params: Params,
        loss_fn: LossFunction | None = None,
        *,
        micro_batches: int,
        stages: int | None = None,
        schedule: Schedule = "1f1b",
        sample: Any = None,
        comm: Communicator | None = None,
    ) -> None:
        self.comm = comm = world() if comm is None else comm

        def prepare() -> tuple[Any, dict[str, Any], None]:
            check_settings(schedule, micro_batches)
            parts = read_stages(model, params, stages, comm.size)
            check_stages(comm, len(parts))
            if sample is not None:
                check_shapes(parts, params, sample)
            holders = stages_by_name(parts, params)
            shapes = [(leaf.shape, leaf.dtype.name) for leaf in jax.tree.leaves(params)]
            terms = {
                "schedule": schedule,
                "micro_batches": micro_batches,
                "layers by stage": [len(part) for part in parts],
                "a checksum of the parameters' shapes": digest([holders, shapes]),
            }
            return (parts, holders), terms, None

        (parts, holders), _ = agree(comm, prepare)
        self._grid = grid = Grid(comm, len(parts))
        self.stage, self.stages = grid.stage, grid.stages
        self.replica, self.replicas = grid.replica, grid.replicas
        self.stage_comm, self.replica_comm = grid.stage_comm, grid.replica_comm
        self.last_weight = self.last_norm = 0.0
        first_layer = sum(map(len, parts[: grid.stage]))
        self._stage = Stage(parts[grid.stage], first_layer, grid.is_first, loss_fn)
        self._has_loss = loss_fn is not None
        self._schedule = schedule
        self._micro_batches = micro_batches
        self._runner = Runner(grid, HostAllocator(), micro_batches)
        self._trees = Trees(grid, holders, params)
        self._accumulated: tuple[Tally, Any] | None = None
        self._jit_average = jit(self._average, donate_argnums=0)
        self._jit_sum_tied = jit(self._sum_tied)

    def scatter(self, tree: Any) -> Any:
        """This stage's part of the whole model's parameters, or of an Optax state of them.

        All ranks call it. Replicas and tied layers get the values of their first rank. The other
        stages' arrays are not read, so they may be shapes alone.
        """
        return self._trees.scatter(tree)

    def gather(self, tree: Any) -> Any:
        """The reverse of `scatter`: gives all ranks the whole tree."""
        return self._trees.gather(tree)

    def value_and_grad(
        self,
        params: Params,
        inputs: Any,
        targets: Any = None,
        *,
        key: Any = None,
        clip: float | None = None,
        accumulate: bool = False,
    ) -> tuple[float, Any]:
        """The mean loss over all replicas' batches, and its gradient by this stage's `params`.

        Only the first stage reads `inputs` and only the last `targets`. A replica without a batch
        passes None for both; if none has one, the loss is NaN and the gradient zero.

        Each random layer, micro-batch and replica gets its own key from `key`. `clip` limits the
        norm of the whole model's gradient. With `accumulate` the gradient is None: the step goes
        on in the next call, and all its batches count as one.

        If a stage raises, it gets its exception and the others get StepCancelled. The next step
        may then begin.
        """
        call = f"value_and_grad(accumulate={bool(accumulate)}, clip={clip})"
        rows = self._begin(call, params, inputs, targets, needs_loss=True, clip=clip)
        accumulated, self._accumulated = self._accumulated, None
        with self._grid.failing_together():
            tally, sums = accumulated or (Tally(), self._stage.zeros(params))
        passes = self._passes(params, inputs, targets, key, has_loss=True, sums=sums)
        batch = self._runner.run(self._schedule, rows, passes, tally)
        batch.attempt(lambda: jax.block_until_ready(passes.sums))
        gradients: Any = None
        if not accumulate:
            with self._grid.failing_together():
                sums = self._stage.zeros(params) if batch.has_failed else passes.sums
                gradients = self._jit_average(sums, params, tally.to_mean, tally.weight)
                synchronize()
        outcome = batch.end()
        self.last_weight = outcome.weight
        if accumulate:
            self._accumulated = tally, passes.sums
            return outcome.loss, None
        with self._grid.failing_together():
            if self._trees.tied:
                gradients |= self._jit_sum_tied(
                    {name: gradients[name] for name in self._trees.tied}
                )
                synchronize()
            if clip is not None:
                gradients = self._clip(gradients, clip)
        return outcome.loss, gradients

    def _average(self, sums: Any, params: Params, to_mean: Any, weight: Any) -> Any:
        mean = jax.tree.map(lambda total: total * to_mean, sums)
        if self.replicas > 1 and jax.tree.leaves(mean):
            mean, _ = average_gradients(mean, weight=weight, comm=self.replica_comm)
        return jax.tree.map(lambda gradient, like: gradient.astype(like.dtype), mean, params)

    def _sum_tied(self, gradients: dict[str, Any]) -> dict[str, Any]:
        tied = self._trees.tied
        return {n: psum(gradients[n], comm=comm, label="tied layer") for n, comm in tied.items()}

    def _clip(self, gradients: dict[str, Any], limit: float) -> Any:
        tied = self._trees.tied
        counted = {n: g for n, g in gradients.items() if n not in tied or tied[n].rank == 0}
        squares = float(_sum_of_squares(counted))
        own = Statistics(squares) if np.isfinite(squares) else Statistics(np.inf, np.inf, True)
        self.last_norm = self.stage_comm.combine_statistics(own).norm
        factor = limit / (self.last_norm + 1e-6)
        return _scale(gradients, factor) if factor < 1 and self.last_norm < np.inf else gradients

    def evaluate(
        self, params: Params, inputs: Any, targets: Any = None, *, key: Any = None
    ) -> float:
        """The loss of `value_and_grad`, from forward passes alone."""
        rows = self._begin("evaluate", params, inputs, targets, needs_loss=True)
        passes = self._passes(params, inputs, targets, key, has_loss=True)
        outcome = self._forward_only(rows, passes).end()
        self.last_weight = outcome.weight
        return outcome.loss

    def predict(
        self, params: Params, inputs: Any, *, key: Any = None, everywhere: bool = False
    ) -> Any:
        """The model's outputs for this replica's inputs, or None if there are none.

        Only the last stage gets them, unless `everywhere` is true.
        """
        rows = self._begin(f"predict({everywhere=})", params, inputs, None, needs_loss=False)
        passes = self._passes(params, inputs, None, key, has_loss=False)
        batch, joined = self._forward_only(rows, passes), [None]

        def join() -> None:
            joined[0] = jax.tree.map(_concatenate, *passes.outputs)
            if everywhere:
                pack(joined[0])  # so that what cannot travel is refused on all ranks

        if passes.outputs:
            batch.attempt(join)
        batch.end()
        with self._grid.failing_together():
            return share(self.stage_comm, self.stages - 1, joined[0]) if everywhere else joined[0]

    def _forward_only(self, rows: list[slice], passes: JaxPasses) -> Batch:
        return self._runner.run("forward", rows, passes, Tally())

    def _passes(
        self, params: Params, inputs: Any, targets: Any, key: Any, has_loss: bool, sums: Any = None
    ) -> JaxPasses:
        first_part = self.replica * self._micro_batches
        return JaxPasses(self._stage, params, inputs, targets, key, first_part, has_loss, sums)

    def _begin(
        self,
        call: str,
        params: Params,
        inputs: Any,
        targets: Any,
        needs_loss: bool,
        clip: float | None = None,
    ) -> list[slice]:
        def count() -> tuple[int | None, int | None]:
            if _internals.current_trace() is not None:
                raise StateError("A pipeline compiles its passes itself. Call it outside of jit.")
            if needs_loss and self._grid.is_last and not self._has_loss:
                raise StateError("The pipeline has no loss. Give loss_fn to its constructor.")
            clipping(clip, 2)
            self._trees.check_own(params)
            return (
                _samples_in("inputs", inputs) if self._grid.is_first else None,
                _samples_in("targets", targets) if self._grid.is_last else None,
            )

        return self._runner.begin(call, count)

    def close(self) -> None:
        """Closes the communicators that were derived."""
        self._grid.close()


def _samples_in(what: str, batch: Any) -> int | None:
    rows = count_rows(what, [np.shape(leaf) for leaf in jax.tree.leaves(batch)])
    if rows is None and batch is not None:
        raise ArgumentError(f"The {what} have no array to cut into micro-batches. Pass a batch.")
    return rows


def _concatenate(*parts: jax.Array) -> jax.Array:
    return jnp.concatenate(parts) if parts[0].ndim else jnp.stack(parts)


@jax.jit
def _sum_of_squares(tree: Any) -> Any:
    widened = (x.astype(wide(x.dtype)) for x in jax.tree.leaves(tree))
    return sum((jnp.vdot(x, x).real for x in widened), jnp.float32(0))


@jax.jit
def _scale(tree: Any, factor: Any) -> Any:
    return jax.tree.map(lambda x: (x * factor).astype(x.dtype), tree)
