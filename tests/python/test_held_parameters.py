"""Bucket sets that hold parameters."""

import numpy as np
import pytest

import libddp
from libddp import Optimizer

COUNTS = [1001, 1, 0, 333]
GROUPS = [Optimizer("adamw", 0.1, 0.5, beta1=0.0, beta2=0.75), Optimizer("sgd", 0.25, momentum=0.5)]


def make_set(strategy):
    buckets = libddp.Buckets(libddp.world(), bucket_bytes=4096, strategy=strategy)
    for index, count in enumerate(COUNTS):
        buckets.declare(f"layer{index}", count, "float32")
    buckets.commit()
    values = [np.frombuffer(buckets.parameter(i), "float32") for i in range(len(COUNTS))]
    for array in values:
        array[:] = 1
    return buckets, values


def reduce(buckets):
    """On 3 ranks, the mean of element i is 2(i + 1)."""
    buckets.begin()
    for index, count in enumerate(COUNTS):
        ramp = np.arange(1, count + 1) * (libddp.world().rank + 1)
        np.frombuffer(buckets.gradient(index), "float32")[:] = ramp
        buckets.ready(index)
    buckets.finish()


def update_and_move_state():
    ramp = 2 * np.arange(1, 1002, dtype="float32")
    for strategy in "sharded", "sharded_gradients", "parameter_server":
        buckets, values = make_set(strategy)
        reduce(buckets)
        assert buckets.update(GROUPS, [0, None, None, 1]) is None
        np.testing.assert_allclose(values[0], 1 - 0.05 - 0.1, rtol=1e-6)
        assert values[1] == 1
        np.testing.assert_allclose(values[3], 1 - 0.25 * ramp[:333], rtol=1e-6)

        master, first, second = np.zeros((3, 1001), "float32")
        assert buckets.gather_state(0, master=master, first_moment=first, second_moment=second) == 1
        np.testing.assert_allclose([master, first, second], [values[0], ramp, ramp**2 / 4], 1e-6)

        buckets.load_state(0, 7, master=ramp, first_moment=ramp)
        reduce(buckets)
        assert buckets.update(GROUPS[1], async_op=True).wait()
        np.testing.assert_allclose(values[0], ramp * (1 - 0.25 * 1.5), rtol=1e-6)
        assert buckets.gather_state(0) == 8

    buckets, values = make_set("sharded")
    reduce(buckets)
    for index in range(len(COUNTS)):
        shard = buckets.shard(index)
        assert len(np.frombuffer(shard.gradient, "float32")) == shard.size
        np.frombuffer(shard.parameter, "float32")[:] -= np.frombuffer(shard.gradient, "float32")
    buckets.update()
    assert buckets.state_bytes == 0
    reduce(buckets)
    buckets.update(Optimizer("adam", 0.0))
    assert buckets.state_bytes == 8 * sum(buckets.shard(i).size for i in range(len(COUNTS)))
    buckets.close()
    np.testing.assert_allclose(values[0], 1 - ramp, rtol=1e-6)  # a view outlives the set


def test_updates_and_state(run_ranks):
    run_ranks(3, update_and_move_state)


def give_bad_arguments():
    world = libddp.world()
    for options, match in ({"strategy": "zero"}, "'sharded'"), ({"staleness": -1}, "None for no"):
        with pytest.raises(libddp.ArgumentError, match=match):
            libddp.Buckets(world, **options)
    for call, match in [
        (lambda b: b.update("adam"), "a libddp.Optimizer"),
        (lambda b: b.update(Optimizer("lion", 1)), "'adamw'"),
        (lambda b: b.update(Optimizer("sgd", "fast")), "are numbers"),
        (lambda b: b.update(Optimizer("sgd", -1)), "learning_rate"),
        (lambda b: b.update(GROUPS, [0]), "has 1 entries, but the set has 4"),
        (lambda b: b.update(GROUPS, [0, 0, 0, 2]), "there are 2 groups"),
        (lambda b: b.shard(4), "no tensor 4"),
        (lambda b: b.gather_state(0, master=np.zeros(1000, "float32")), "1001 float32"),
        (lambda b: b.load_state(0, first_moment=np.zeros(1001)), "1001 float32"),
        (lambda b: b.load_state(0, -1), "updates is -1"),
    ]:
        buckets = libddp.Buckets(world.split(0), strategy="sharded")
        for count in COUNTS:
            buckets.declare(str(count), count, "float32")
        buckets.commit()
        reduce(buckets)
        with pytest.raises(libddp.ArgumentError, match=match):
            call(buckets)


def test_bad_arguments_are_refused(run_ranks):
    run_ranks(1, give_bad_arguments)
