"""Collectives run in program order, whatever XLA would rather do."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax_support import assert_close, place

import libddp
import libddp.jax as lj

pytestmark = pytest.mark.both_jax_releases


def last_labels(count):
    return [operation.label for operation in lj.world().history()[-count:]]


def independent_calls(jit):
    """The ranks' inputs are ready in opposite orders, and they use different results."""
    rank, _ = place()

    def late(value, rounds):
        return value + 0 * lax.fori_loop(0, rounds, lambda _, m: jnp.tanh(m @ m), jnp.eye(64))[0, 0]

    @jit
    def program(x):
        delays = [1 + 20 * (i if rank else 5 - i) for i in range(6)]
        sums = [lj.psum(late(x * 10**i, delay)) for i, delay in enumerate(delays)]
        return sums[::-2] if rank else sums

    expected = [3.0 * 10**i for i in range(6)]
    assert_close(program(rank + 1.0), expected[::-2] if rank else expected)


def equal_and_unused_calls(jit):
    rank, _ = place()

    @jit
    def program(x):
        first = lj.psum(x, label="same")
        second = lj.psum(x if rank else x + 1, label="same")  # XLA could merge rank 1's
        lj.barrier(label="barrier")
        lax.fori_loop(0, 2, lambda _, y: (lj.pmax(x, label="constant"), y)[1], x)
        lax.while_loop(lambda y: lj.pmin(y, label="test") < 2, lambda y: y + 1, x)
        lax.cond(x > 0, lambda: lj.barrier(label="taken"), lambda: lj.barrier(label="other"))
        return (first, second) if rank else None

    assert program(1.0) == ((2, 3) if rank else None)
    expected = ["same", "same", "barrier", "constant", "constant", "test", "test", "taken"]
    assert last_labels(8) == expected


def unused_under_grad(jit):
    """A metric that no rank differentiates has no backward call, and no NaN comes from it."""

    def layer(x):
        lj.psum(jnp.sqrt(x), label="metric")
        return lj.psum(x, label="used")

    def scanned(x):
        return lax.scan(lambda y, _: (layer(y), None), x, length=1)[0]

    for function in (layer, jit(layer), jax.checkpoint(layer), scanned):
        lj.barrier(label="start")
        assert jit(jax.grad(function))(0.0) == 2
        assert last_labels(4) == ["start", "metric", "used", "gradient of used"]


def programs_and_direct_calls(jit, next_jit):
    """Nothing waits between these, and all have the same signature."""
    rank, _ = place()
    comm = lj.world()

    @jit
    def slow(matrix):
        spent = lax.fori_loop(0, 200 * rank, lambda _, m: jnp.tanh(m @ m), matrix)
        return lj.psum(1 + 0 * spent[0, :1])

    quick, matrix, ten = next_jit(lj.psum), jnp.eye(128), jnp.full(1, 10.0)
    for _ in range(3):
        first, second, third = slow(matrix), quick(ten), np.full(1, 100, np.float32)
        comm.allreduce(third)
        assert (first[0], second[0], third[0]) == (2, 20, 200)

    with comm.split(0) as same:
        found = jit(lambda matrix: lj.psum(slow(matrix), comm=same))(matrix)
    assert found[0] == 4


def compiled_ahead_of_time():
    program = jax.jit(lj.psum).lower(1.0).compile()
    assert [program(1.0) for _ in range(3)] == [2, 2, 2]


def order_holds():
    compiled_ahead_of_time()
    for jit in (jax.jit, lj.jit):
        independent_calls(jit)
        equal_and_unused_calls(jit)
        unused_under_grad(jit)
        for next_jit in (jax.jit, lj.jit):
            programs_and_direct_calls(jit, next_jit)


def test_every_rank_keeps_program_order(run_jax):
    run_jax(2, order_holds)


def barrier_waits(path):
    if lj.world().rank == 0:
        lj.barrier()
        assert path.exists()
    else:
        time.sleep(0.3)
        path.touch()
        lj.barrier()


def test_a_barrier_waits_for_every_rank(run_jax, tmp_path):
    run_jax(2, barrier_waits, tmp_path / "arrived")


def dropped_by_grad():
    rank, _ = place()

    def one_rank_ignores_it(x, comm):
        total = lj.psum(x, comm=comm)
        return x if rank else total

    def each_uses_another(x, comm):
        return [lj.psum(x, comm=comm), lj.psum(2 * x, comm=comm)][rank]

    def each_uses_another_leaf(x, comm):
        return lj.psum([x, 2 * x], comm=comm)[rank]

    def each_stops_another_leaf(x, comm):
        return sum(lj.psum([x, lax.stop_gradient(x)][:: 1 - 2 * rank], comm=comm))

    for loss in (
        one_rank_ignores_it,
        each_uses_another,
        each_uses_another_leaf,
        each_stops_another_leaf,
    ):
        with lj.world().split(0) as comm:
            step = jax.jit(
                lambda x, loss=loss, comm=comm: lj.psum(jax.grad(loss)(x, comm), comm=comm)
            )
            with pytest.raises(RuntimeError, match=r"gradient of psum.*DDP_ERROR_MISMATCH"):
                step(1.0).block_until_ready()
            assert comm.failure().status == libddp.MismatchError.status


def test_a_collective_that_grad_drops_on_one_rank_is_a_mismatch_on_all(run_jax):
    run_jax(2, dropped_by_grad)


def in_rows_and_columns():
    rank, _ = place()
    row, column = lj.world().split(rank // 2), lj.world().split(rank % 2, key=-rank)

    @jax.jit
    def program(x):
        return lj.psum(x, comm=row), lj.all_gather(x, comm=column), lj.psum(x)

    return [np.asarray(found).tolist() for found in program(10**rank)]


def test_sub_communicators_share_one_program(run_jax):
    assert run_jax(4, in_rows_and_columns) == [
        [11, [100, 1], 1111],
        [11, [1000, 10], 1111],
        [1100, [100, 1], 1111],
        [1100, [1000, 10], 1111],
    ]
