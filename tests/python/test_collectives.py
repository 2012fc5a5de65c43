"""Results of the collectives, against NumPy's float64 and integer arithmetic."""

import array
import ctypes

import numpy as np
import pytest

import libddp

FLOATS = ["float16", "bfloat16", "float32", "float64"]
INTEGERS = ["int8", "uint8", "int32", "int64"]
OPS = ["sum", "avg", "prod", "min", "max"]
EPSILON = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 2**-21, "float64": 2**-50}


def make_values(dtype, count, seed):
    random = np.random.default_rng(seed)
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        return random.integers(limits.min, limits.max, count, dtype, endpoint=True)
    values = random.uniform(0.5, 2, count) * random.choice([-1, 1], count)
    if dtype == "bfloat16":
        return (values.astype("float32").view("uint32") >> 16).astype("uint16")
    return values.astype(dtype)


def widen(values, dtype):
    if dtype == "bfloat16":
        values = (values.astype("uint32") << 16).view("float32")
    return values.astype(object if dtype in INTEGERS else "float64")


def misaligned_copy(values, offset):
    copy = np.empty(values.nbytes + offset, "uint8")[offset:].view(values.dtype)
    copy[...] = values
    return copy


def check_against_oracle(result, inputs, dtype, op):
    wide = np.stack([widen(values, dtype) for values in inputs])
    expected = getattr(wide, "sum" if op == "avg" else op)(axis=0)
    if dtype in FLOATS:
        expected = expected / len(inputs) if op == "avg" else expected
        tolerance = EPSILON[dtype]
        np.testing.assert_allclose(widen(result, dtype), expected, tolerance, tolerance)
        return
    if op == "avg":
        expected = np.sign(expected) * (abs(expected) // len(inputs))
    np.testing.assert_array_equal(result, (expected % 2**64).astype("uint64").astype(dtype))


def reduce_everything():
    comm = libddp.world()
    random = np.random.default_rng(1)
    bits = b""
    for dtype in FLOATS + INTEGERS:
        reinterpret = dtype if dtype == "bfloat16" else None
        for op in OPS:
            for count in (0, random.integers(1, 20), random.integers(1000, 20000)):
                seed, offset, in_place, async_op = random.integers([2**30, 8, 2, 2])
                inputs = [make_values(dtype, count, seed + rank) for rank in range(comm.size)]
                mine = misaligned_copy(inputs[comm.rank], offset)
                out = None if in_place else np.empty_like(mine)
                work = comm.allreduce(mine, op, out=out, dtype=reinterpret, async_op=async_op)
                assert work.wait() if async_op else work is None
                result = mine if in_place else out
                check_against_oracle(result, inputs, dtype, op)
                assert in_place or np.array_equal(mine, inputs[comm.rank])
                bits += result[:50].tobytes()
    return bits


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_every_dtype_and_op(run_ranks, size):
    assert len(set(run_ranks(size, reduce_everything))) == 1


def move_everything():
    comm = libddp.world()
    others = ["bool", "int16", "uint64", "complex64", "longdouble", "U3", "M8[s]", [("Ox", "i2")]]
    for dtype in ["float16", "float32", "float64", *INTEGERS, *others]:
        inputs = [
            np.random.default_rng(rank).integers(0, 2, (7, 11)).astype(dtype)
            for rank in range(comm.size)
        ]
        gathered = np.zeros((comm.size, 7, 11), dtype)
        comm.allgather(inputs[comm.rank], gathered)
        assert np.array_equal(gathered, np.stack(inputs))
        for root in range(comm.size):
            mine, out = inputs[comm.rank].copy(), np.zeros((7, 11), dtype)
            comm.broadcast(mine, root, out=out, async_op=True).wait()
            assert np.array_equal(out, inputs[root])
            assert np.array_equal(mine, inputs[comm.rank])
            comm.broadcast(mine, root=root)
            assert np.array_equal(mine, inputs[root])
    table = np.full((comm.size, 2), comm.rank)
    comm.allgather(table[comm.rank], table)
    assert table.tolist() == [[rank, rank] for rank in range(comm.size)]


@pytest.mark.parametrize("size", [1, 3])
def test_broadcast_and_allgather_move_any_dtype(run_ranks, size):
    run_ranks(size, move_everything)


def reduce_plain_buffers():
    comm = libddp.world()
    doubles = array.array("d", [1.5, comm.rank])
    comm.allreduce(doubles)
    assert doubles.tolist() == [3, 1]
    integers = (ctypes.c_int32 * 2)(-7, comm.rank)
    comm.allreduce(integers)
    assert list(integers) == [-14, 1]
    scalar = np.array(comm.rank + 2.0)
    comm.allreduce(scalar, "prod")
    assert scalar == 6
    text = bytearray(4)
    comm.allgather(b"r%d" % comm.rank, text)
    assert text == b"r0r1"


def test_buffer_protocol(run_ranks):
    run_ranks(2, reduce_plain_buffers)


def reduce_shared_memory():
    comm = libddp.world()
    memory = comm.alloc(4_000_000)
    assert (len(memory), memory.nbytes, memory.dtype) == (4_000_000, 4_000_000, None)
    values = np.frombuffer(memory, "float32")
    assert not values.any()
    values += comm.rank + 1
    comm.allreduce(values)
    comm.allreduce(memory, dtype="float32")
    counters = comm.counters()
    assert counters.operations == 2
    # A copy on the way, by the binding or the library, would show here.
    assert 0 < counters.bytes_read + counters.bytes_written <= 2 * 2.1 * len(memory)
    with pytest.raises(libddp.ArgumentError, match=r"untyped bytes.*dtype="):
        comm.allreduce(memory)
    assert bytes(comm.alloc(0)) == b""
    comm.close()
    del memory
    assert (values == 6).all()


def test_allocated_memory(run_ranks):
    run_ranks(2, reduce_shared_memory)


def arrive_late_at_barrier(flag):
    comm = libddp.world()
    if comm.rank == 0:
        flag.touch()
    comm.barrier(label="after the flag")
    return flag.exists()


def test_barrier(run_ranks, tmp_path):
    assert run_ranks(3, arrive_late_at_barrier, tmp_path / "flag") == [True] * 3
