"""Gradient buckets."""

import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from binding_support import is_exported
from shared_support import eventually

import libddp

COUNTS = [1000, 1, 0, 5000, 300]


def make_buckets(comm, **options):
    buckets = libddp.Buckets(comm, bucket_bytes=4096, **options)
    for index, count in enumerate(COUNTS):
        assert buckets.declare(f"layer{index}", count, "float32") == index
    buckets.commit()
    return buckets, [np.frombuffer(buckets.gradient(i), "float32") for i in range(len(COUNTS))]


def gradient(step, rank, index):
    return np.random.default_rng([step, rank, index]).normal(size=COUNTS[index]).astype("float32")


def average_gradients():
    comm, hooked = libddp.world(), {}

    def on_bucket(bucket):
        hooked[bucket] = bytes(buckets.bucket(bucket))

    buckets, views = make_buckets(comm, on_bucket=on_bucket)
    assert buckets.bucket_count > 1
    assert {buckets.bucket_of(i) for i in range(len(COUNTS))} == set(range(buckets.bucket_count))
    weights = np.arange(comm.size) + 1.0
    for step in range(1, 5):
        hooked.clear()
        multipliers = weights if step % 2 else weights * 3
        buckets.begin(
            weights[comm.rank], None if step % 2 else multipliers[comm.rank], loss_scale=4
        )
        for index in range(4):
            views[index][...] = gradient(step, comm.rank, index)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(buckets.ready, range(4)))
        assert buckets.finish(async_op=True).wait() if step > 2 else buckets.finish() is None
        for index in range(4):
            parts = [gradient(step, rank, index).astype("float64") for rank in range(comm.size)]
            expected = multipliers @ np.stack(parts) / (4 * weights.sum())
            np.testing.assert_allclose(views[index], expected, atol=1e-6)
        assert hooked == {b: bytes(buckets.bucket(b)) for b in range(buckets.bucket_count)}
        stored = np.concatenate(views).astype("float64")
        squares = pytest.approx(stored @ stored, rel=1e-5)
        expected = (step, weights.sum(), squares, abs(stored).max(), False, (4,), False, None)
        assert buckets.result()[:8] == expected


@pytest.mark.parametrize("size", [1, 2, 3])
def test_weighted_mean(run_ranks, size):
    run_ranks(size, average_gradients)


def register_own_memory():
    comm = libddp.world()
    data = bytearray(np.full(3, comm.rank, "float64").tobytes())
    half = np.full(2, np.inf, "float16")
    with libddp.Buckets(comm) as buckets:
        indices = [buckets.register("data", data, dtype="float64"), buckets.register("half", half)]
        buckets.commit()
        assert buckets.gradient(1).dtype == "float16"
        buckets.begin()
        for index in indices:
            buckets.ready(index)
        buckets.finish()
        assert buckets.result().not_finite is True
        assert is_exported(data)
    assert not is_exported(data)
    return np.frombuffer(data).tolist()


def test_registered_arrays(run_ranks):
    assert run_ranks(2, register_own_memory) == [[0.5] * 3] * 2


def cancel_a_step(async_op):
    comm = libddp.world()
    buckets, views = make_buckets(comm)
    buckets.begin()
    if comm.rank == 1:
        work = buckets.cancel(async_op=async_op)
        assert work.wait() if async_op else work is None
    else:
        with pytest.raises(libddp.StepCancelled, match="ank 1"):
            buckets.finish(async_op=async_op).wait()
    buckets.begin()
    views[1][0] = comm.rank
    buckets.ready(1)
    buckets.finish()
    comm.allreduce(buckets.gradient(1))
    return views[1].item()


@pytest.mark.parametrize("async_op", [False, True])
def test_cancel(run_ranks, async_op):
    assert run_ranks(2, cancel_a_step, async_op) == [1, 1]


def raise_in_hook():
    errors, unraisable = [], []
    sys.unraisablehook = lambda report: unraisable.append(str(report.exc_value))

    def on_bucket(bucket):
        if errors:
            raise errors.pop(0)

    buckets, _ = make_buckets(libddp.world(), on_bucket=on_bucket)
    for async_op in (False, True):
        errors[:] = KeyError("first"), KeyError("second")
        buckets.begin()
        with pytest.raises(KeyError, match="first"):
            buckets.finish(async_op=async_op).wait()
        buckets.begin()
        buckets.finish()
    errors.append(ValueError("nobody waits"))
    buckets.begin()
    buckets.finish(async_op=True)
    eventually(lambda: unraisable == ["nobody waits"])


def test_a_hook_error_surfaces_from_finish(run_ranks):
    run_ranks(2, raise_in_hook)


def test_misuse():
    comm = libddp.Communicator()
    fresh, (buckets, _) = libddp.Buckets(comm), make_buckets(comm)
    for kind, message, call in [
        (TypeError, "Communicator", lambda: libddp.Buckets(None)),
        (libddp.ArgumentError, "bucket_bytes is 0", lambda: libddp.Buckets(comm, bucket_bytes=0)),
        (libddp.ArgumentError, "on_bucket is 3", lambda: libddp.Buckets(comm, on_bucket=3)),
        (libddp.ArgumentError, "count is -1", lambda: fresh.declare("a", -1, "float32")),
        (libddp.ArgumentError, "dtype is None", lambda: fresh.declare("a", 1, None)),
        (libddp.ArgumentError, "int32", lambda: fresh.register("a", np.ones(1, "int32"))),
        (libddp.ArgumentError, "read-only", lambda: fresh.register("a", bytes(4))),
        (libddp.StateError, "commit", lambda: fresh.gradient(0)),
        (libddp.StateError, "commit", lambda: fresh.bucket_count),
        (libddp.StateError, "commit", fresh.begin),
        (libddp.StateError, "committed", lambda: buckets.declare("a", 1, "float32")),
        (libddp.ArgumentError, "no tensor 5", lambda: buckets.gradient(5)),
        (libddp.ArgumentError, "no bucket -1", lambda: buckets.bucket(-1)),
        (libddp.ArgumentError, "index is 'a'", lambda: buckets.ready("a")),
        (libddp.ArgumentError, "weight", lambda: buckets.begin(-1)),
        (libddp.StateError, "begin", lambda: buckets.ready(0)),
        (libddp.StateError, "begin", lambda: buckets.finish(async_op=True)),
        (libddp.StateError, "result", buckets.result),
    ]:
        with pytest.raises(kind, match=message):
            call()
    buckets.close()
    for call in (buckets.begin, buckets.finish, buckets.result, lambda: buckets.gradient(0)):
        with pytest.raises(libddp.StateError, match="closed"):
            call()
    assert comm.failure() is None


def test_views_outlive_their_owners():
    comm = libddp.Communicator()
    buckets, views = make_buckets(comm)
    views[3][...] = 7
    buckets.close()
    comm.close()
    del buckets, comm
    gc.collect()
    views[3] += 1
    assert (views[3] == 8).all()


def collect_a_cycle_in_mid_step():
    class Trainer:
        def hook(self, bucket):
            self.last = bucket

    for _ in range(20):
        trainer, comm = Trainer(), libddp.Communicator()
        trainer.buckets, _ = make_buckets(comm, on_bucket=trainer.hook)
        trainer.buckets.begin()
        for index in range(len(COUNTS)):
            trainer.buckets.ready(index)
        is_alive = weakref.ref(trainer)
        del trainer
        eventually(lambda: gc.collect() >= 0 and is_alive() is None)  # noqa: B023
        assert comm.failure().status == libddp.AbortedError.status


def test_a_cycle_through_the_hook_is_collected(run_ranks):
    run_ranks(1, collect_a_cycle_in_mid_step)


def close_in_hook():
    buckets, views = make_buckets(libddp.world(), on_bucket=lambda bucket: buckets.close())
    del views
    buckets.begin()
    with pytest.raises(libddp.AbortedError, match="closed in mid-step"):
        buckets.finish()


def test_a_hook_may_close_its_set(run_ranks):
    run_ranks(1, close_in_hook)


def close_during_finish():
    comm, side = libddp.Communicator(), libddp.Communicator()
    buckets, _ = make_buckets(comm)
    side.barrier()
    if comm.rank == 0:

        def finish_has_begun():
            with pytest.raises(libddp.StateError) as caught:
                buckets.result()
            return "Another thread" in str(caught.value)

        buckets.begin()
        threading.Thread(target=lambda: (eventually(finish_has_begun), buckets.close())).start()
        with pytest.raises(libddp.AbortedError):
            buckets.finish()
    side.barrier()
    with pytest.raises(libddp.AbortedError, match="closed in mid-step"):
        comm.barrier()


def test_close_from_another_thread_tells_all_ranks(run_ranks):
    run_ranks(2, close_during_finish)
