"""Collectives and gradient averaging for JAX programs with one process for each rank.

The Optax transformation is in libddp.jax.optax.
"""

from libddp._extras import needing_extra

with needing_extra("jax"):
    from ._average import Step
    from ._collectives import (
        all_gather,
        all_to_all,
        barrier,
        broadcast,
        pmax,
        pmean,
        pmin,
        ppermute,
        psum,
        psum_scatter,
    )
    from ._gradients import average_gradients, broadcast_parameters, value_and_grad
    from ._jit import jit
    from ._loss_scale import LossScale
    from ._pipeline import Layer, Pipeline, split_sequential
    from ._teams import synchronize, world

__all__ = [
    "Layer",
    "LossScale",
    "Pipeline",
    "Step",
    "all_gather",
    "all_to_all",
    "average_gradients",
    "barrier",
    "broadcast",
    "broadcast_parameters",
    "jit",
    "pmax",
    "pmean",
    "pmin",
    "ppermute",
    "psum",
    "psum_scatter",
    "split_sequential",
    "synchronize",
    "value_and_grad",
    "world",
]
