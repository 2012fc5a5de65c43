"""Data-parallel training without Optax."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import libddp
from libddp import Communicator

from ._average import ClipBy, Step, Terms, as_weight, average, clipping
from ._calls import wide
from ._collectives import broadcast, pmean, psum
from ._loss_scale import LossScale
from ._primitive import digest
from ._strategy import Summing, summing
from ._teams import team_of

Tree = TypeVar("Tree")


def broadcast_parameters(tree: Tree, root: int = 0, *, comm: Communicator | None = None) -> Tree:
    """Gives every rank the root's arrays, and leaves other leaves alone.

    The ranks' trees must have the same paths and shapes.
    """
    with_paths, structure = jax.tree_util.tree_flatten_with_path(tree)
    leaves = [leaf for _, leaf in with_paths]
    chosen = [i for i, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray | np.number)]
    layout = [(jax.tree_util.keystr(with_paths[i][0]), leaves[i].shape) for i in chosen]
    label = f"parameters with paths and shapes {digest(layout)}"
    arrays = broadcast([leaves[i] for i in chosen], root, comm=comm, label=label)
    for i, array in zip(chosen, arrays, strict=True):
        leaves[i] = array
    result: Tree = jax.tree.unflatten(structure, leaves)
    return result


def average_gradients(
    gradients: Tree,
    *,
    weight: ArrayLike | None = None,
    loss_scale: LossScale | None = None,
    clip: float | None = None,
    clip_by: ClipBy = 2,
    strategy: Summing = "allreduce",
    comm: Communicator | None = None,
) -> tuple[Tree, Step]:
    """The mean of the ranks' gradients by their weights, unscaled and clipped.

    `weight` is this rank's number of samples or tokens; a rank of weight 0 is left out.
    """
    terms = Terms(weight, loss_scale, clipping(clip, clip_by))
    return average(gradients, team_of(comm), terms, summing(strategy))


def _mean_loss(loss: jax.Array, weight: ArrayLike | None, comm: Communicator) -> jax.Array:
    widened = loss.astype(wide(loss.dtype))
    if weight is None:
        return pmean(widened, comm=comm, label="loss").astype(loss.dtype)
    own = as_weight(weight).astype(widened.dtype)
    terms = jnp.stack([jnp.where(own == 0, 0, own * widened), own])
    total, total_weight = psum(terms, comm=comm, label="weighted loss")
    return jnp.where(total_weight == 0, 0, total / total_weight).astype(loss.dtype)


def value_and_grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    weight: ArrayLike | None = None,
    loss_scale: LossScale | None = None,
    clip: float | None = None,
    clip_by: ClipBy = 2,
    strategy: Summing = "allreduce",
    return_step: bool = False,
    comm: Communicator | None = None,
) -> Callable[..., tuple[Any, ...]]:
    """As jax.value_and_grad, but the value and the gradients are means over the ranks.

    Auxiliary data stays this rank's own. `return_step` adds a Step to the pair. The other keywords
    are those of average_gradients; with `loss_scale`, the loss is scaled here.
    """
    terms, way = Terms(weight, loss_scale, clipping(clip, clip_by)), summing(strategy)
    if loss_scale is not None and not (return_step and isinstance(loss_scale, LossScale)):
        raise libddp.ArgumentError(
            "loss_scale must be a libddp.jax.LossScale, and needs return_step=True: the Step says "
            "whether to apply the gradients, and has the next scale."
        )

    def scaled(*args: Any, **kwargs: Any) -> tuple[Any, tuple[Any, Any]]:
        result = fun(*args, **kwargs)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(
                "With has_aux, the function must return a pair of the loss and the rest."
            )
        loss, aux = result if has_aux else (result, None)
        return loss * loss_scale.scale if loss_scale else loss, (loss, aux)

    @functools.wraps(fun)
    def averaged(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        team = team_of(comm)
        gradients, (loss, aux) = jax.grad(scaled, argnums, has_aux=True)(*args, **kwargs)
        gradients, step = average(gradients, team, terms, way, reports=return_step)
        loss = _mean_loss(jnp.asarray(loss), weight, team.comm)
        value = (loss, aux) if has_aux else loss
        return (value, gradients, step) if return_step else (value, gradients)

    return averaged
