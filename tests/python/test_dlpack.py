"""Arrays that arrive through DLPack: torch's, NumPy's, and altered ones."""

import ctypes
import gc
import os
import weakref

import numpy as np
import pytest
import torch

import libddp


class Legacy:
    def __init__(self, values):
        self.values = values

    def __dlpack__(self, stream=None):
        return self.values.__dlpack__()


class Versioned:
    """Overwrites the 32-bit fields at the given offsets of the DLManagedTensorVersioned."""

    MAJOR, FLAGS, DEVICE_TYPE, DTYPE, BYTE_OFFSET = 0, 24, 40, 52, 72

    def __init__(self, values, changes=()):
        self.values, self.changes = values, dict(changes)

    def __dlpack__(self, **options):
        capsule = self.values.__dlpack__(**options)
        get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(
            capsule, b"dltensor_versioned"
        )
        for offset, value in self.changes.items():
            ctypes.c_int32.from_address(address + offset).value = value
        return capsule


def reduce_tensors():
    comm = libddp.world()
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    for dtype in [*floats, torch.int8, torch.uint8, torch.int32, torch.int64]:
        for wrap in (lambda tensor: tensor, Legacy, torch.to_dlpack):
            whole = (torch.arange(12) + comm.rank).to(dtype)
            comm.allreduce(wrap(whole[2:8].view(2, 1, 3)))
            expected = torch.arange(12) + comm.rank
            expected[2:8] = 2 * torch.arange(2, 8) + 1
            assert torch.equal(whole, expected.to(dtype))
    for dtype in (torch.bool, torch.int16, torch.complex64, torch.float8_e4m3fn):
        out = torch.zeros(2, 3, dtype=dtype)
        comm.allgather(torch.full((3,), comm.rank).to(dtype), out)
        assert out.to(torch.complex64).tolist() == [[0] * 3, [1] * 3]
    out = np.zeros((), "float32")
    comm.allreduce(torch.tensor(2.5), out=out)
    assert out == 5
    comm.allreduce(torch.empty(0, 3).t())
    row = torch.ones(4, 1).t()
    comm.allreduce(row)
    assert row.tolist() == [[2] * 4]
    values = np.ones(4)
    comm.allreduce(Versioned(values[:2], {Versioned.BYTE_OFFSET: 8}))
    assert values.tolist() == [1, 2, 2, 1]


def test_tensors_are_reduced_in_place(run_ranks):
    run_ranks(2, reduce_tensors)


def refuse_tensors():
    comm = libddp.world()
    values = np.ones(4)
    read_only = np.ones(4)
    read_only.flags.writeable = False
    consumed = torch.to_dlpack(torch.ones(3))
    torch.from_dlpack(consumed)
    for bad, kind, message in [
        (consumed, libddp.ArgumentError, "does not give access"),
        (torch.ones(3, 4).t(), libddp.ArgumentError, "not C-contiguous"),
        (torch.ones(1).expand(4), libddp.ArgumentError, "not C-contiguous"),
        (torch.ones(3, requires_grad=True), libddp.ArgumentError, "detach"),
        (torch.ones(3).to_sparse(), libddp.ArgumentError, "does not give access"),
        (torch.ones(3, device="meta"), libddp.ArgumentError, "does not give access"),
        (torch.ones(3, dtype=torch.int16), libddp.ArgumentError, "int16, which cannot be reduced"),
        (Versioned(read_only), libddp.ArgumentError, "read-only"),
        (Versioned(values, {Versioned.FLAGS: 2}), libddp.ArgumentError, "read-only"),
        (Versioned(values, {Versioned.DTYPE: 0x10400}), libddp.ArgumentError, "of 4 bits"),
        (Versioned(values, {Versioned.DEVICE_TYPE: 10}), libddp.UnsupportedError, "host memory"),
        (Versioned(values, {Versioned.MAJOR: 2}), libddp.UnsupportedError, "DLPack 2"),
    ]:
        with pytest.raises(kind, match=message):
            comm.allreduce(bad)
    with pytest.raises(libddp.ArgumentError, match="bfloat16 but out holds float16"):
        comm.allreduce(torch.ones(2).bfloat16(), out=torch.ones(2).half())
    comm.allreduce(Versioned(read_only), out=values)
    assert values.tolist() == [2] * 4


def test_unfit_tensors_are_refused(run_ranks):
    run_ranks(2, refuse_tensors)


def hold_until_complete(wrap):
    comm, side = libddp.Communicator(), libddp.Communicator()
    values = np.ones(3)
    alive = weakref.ref(values)
    if comm.rank == 1:
        side.barrier()
    work = comm.allreduce(wrap(values), async_op=True)
    del values
    if comm.rank == 0:
        gc.collect()
        assert alive() is not None
        side.barrier()
    work.wait()
    assert alive() is None


@pytest.mark.parametrize("wrap", [Legacy, Versioned, np.ndarray.__dlpack__])
def test_a_tensor_is_held_for_just_as_long_as_needed(run_ranks, wrap):
    run_ranks(2, hold_until_complete, wrap)


def join_through_torch_store(path):
    store = torch.distributed.FileStore(str(path), 2)
    with libddp.Communicator(rank=int(os.environ["RANK"]), size=2, store=store) as comm:
        total = torch.tensor([comm.rank + 1])
        comm.allreduce(total)
        return total.item()


def test_torch_store(run_ranks, tmp_path):
    env = dict.fromkeys(["MASTER_ADDR", "MASTER_PORT", "LIBDDP_JOB"])
    assert run_ranks(2, join_through_torch_store, tmp_path / "store", env=env) == [3, 3]


def view_memory():
    comm = libddp.world()
    with libddp.Buckets(comm) as buckets:
        buckets.declare("weight", 3, "bfloat16")
        buckets.commit()
        gradient = torch.from_dlpack(buckets.gradient(0).__dlpack__()).fill_(2)
        assert torch.frombuffer(buckets.gradient(0), dtype=torch.bfloat16).equal(gradient)
    memory = comm.alloc(8)
    memoryview(memory)[7] = 5
    assert memory.device is None and not hasattr(memory, "__cuda_array_interface__")
    with pytest.raises(BufferError, match="only views"):
        memory.__dlpack__(copy=True)
    view = np.from_dlpack(memory)
    del memory
    gc.collect()
    assert view.tolist() == [0] * 7 + [5] and gradient.tolist() == [2] * 3


def test_the_librarys_memory_is_exported_and_lives_as_long_as_a_view(run_ranks):
    run_ranks(1, view_memory)
