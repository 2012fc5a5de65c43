"""What the JAX tests share."""

import jax
import numpy as np

import libddp.jax as lj

PRELOAD = ("numpy", "jax", "jax.numpy", "optax", "libddp.jax.optax")
# LLVM's optimiser would take most of the time. XLA's own passes, which reorder calls, still run.
XLA_FLAGS = "--xla_backend_optimization_level=0"
if jax.__version_info__ < (0, 11):  # A third of the time again. XLA exits on a flag that it lacks.
    XLA_FLAGS += " --xla_cpu_use_fusion_emitters=false"


def place():
    return lj.world().rank, lj.world().size


def on_host(tree):
    return jax.tree.map(np.asarray, tree)


def assert_close(found, expected, tolerance=1e-5):
    __tracebackhide__ = True
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.shape(ours) == np.shape(theirs)
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_same_bits(*trees):
    __tracebackhide__ = True
    bits = [[np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)] for tree in trees]
    assert all(each == bits[0] for each in bits)


def assert_same_on_all_ranks(tree):
    """Through the binding, and so not through the code under test."""
    arrays = [np.frombuffer(np.asarray(x).tobytes(), np.uint8) for x in jax.tree.leaves(tree)]
    lj.world().check_replicas({str(i): array for i, array in enumerate(arrays)})
