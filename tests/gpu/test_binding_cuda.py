"""The Python binding on a GPU's memory, with torch as the source of arrays and streams."""

import gc
import math
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from torch_gpu_support import (
    ALL_LAYOUTS,
    GPU,
    assert_equal,
    keep_busy,
    never_waiting,
    run_cases,
    share_the_card,
)

import libddp

pytestmark = pytest.mark.gpu


class Interface:
    """Has only __cuda_array_interface__."""

    def __init__(self, tensor, **changes):
        self.tensor = tensor
        self.__cuda_array_interface__ = tensor.__cuda_array_interface__ | changes


class PlainDLPack:
    """Does not tell which stream is current."""

    def __init__(self, tensor):
        self.__dlpack__ = tensor.__dlpack__


def own_values(comm, count=1000):
    return torch.arange(count, device=GPU, dtype=torch.float32) + comm.rank


def total_of(comm, count=1000):
    return torch.arange(count, dtype=torch.float32) * comm.size + sum(range(comm.size))


def orders_streams(comm):
    return comm.device_transport != "staged"


def every_kind_of_array(comm):
    for wrap in (lambda tensor: tensor, torch.to_dlpack, Interface, PlainDLPack):
        values = own_values(comm)
        comm.allreduce(wrap(values))
        assert_equal(values, total_of(comm))
    blocks = [torch.empty(rank + 1, device=GPU) for rank in range(comm.size)]
    comm.allgatherv(own_values(comm, comm.rank + 1), blocks)
    for rank, block in enumerate(blocks):
        assert_equal(block, torch.arange(rank + 1.0) + rank)


def streams(comm):
    side = torch.cuda.Stream()
    for call in (
        lambda values: comm.allreduce(values),
        lambda values: comm.allreduce(torch.to_dlpack(values), stream=side),
        lambda values: comm.allreduce(PlainDLPack(values), stream=side.cuda_stream),
        lambda values: comm.allreduce(Interface(values, stream=side.cuda_stream)),
        lambda values: comm.allreduce(values, async_op=True).wait_on_stream(side),
    ):
        with torch.cuda.stream(side):
            values = torch.zeros(1000, device=GPU)
            keep_busy(0.05)
            values += own_values(comm)
            call(values)
            assert_equal(values + 1, total_of(comm) + 1)


def the_host_goes_on(comm):
    values, more = own_values(comm), own_values(comm)
    with never_waiting(orders_streams(comm)):
        comm.allreduce(values)
        with comm.group() as group:
            group.allreduce(more)
        comm.barrier(device=0)
    comm.synchronize()
    assert_equal(values, total_of(comm))
    assert_equal(more, total_of(comm))


def arrays_live_while_in_use(comm):
    array, out = Interface(own_values(comm)), torch.empty(1000, device=GPU)
    alive = weakref.ref(array)
    busy = keep_busy(0.5)
    comm.allreduce(array, out=out)
    del array
    gc.collect()
    assert alive() is not None or busy.query()
    assert_equal(out, total_of(comm))


def closing_finishes_what_a_stream_awaits(comm):
    values = own_values(comm)
    with comm.split(0) as derived:
        derived.attach_device(0)
        keep_busy(0.2)
        derived.allreduce(values)
    assert_equal(values, total_of(comm))


def device_memory(comm):
    memory = comm.alloc(4000, device=0)
    assert (memory.device, memory.nbytes, memory.__dlpack_device__()) == (0, 4000, (2, 0))
    view = torch.from_dlpack(memory).view(torch.float32)
    assert torch.as_tensor(memory, device=GPU).data_ptr() == view.data_ptr()
    with pytest.raises(BufferError, match="from_dlpack"):
        memoryview(memory)
    view += own_values(comm)
    comm.allreduce(memory, dtype="float32")
    del memory
    gc.collect()
    assert_equal(view, total_of(comm))


def buckets_and_scaler(comm):
    scaler, registered = libddp.LossScaler(8, growth_interval=1), torch.empty(3, device=GPU)
    scale = torch.from_dlpack(scaler.move(0))
    with libddp.Buckets(comm, device=0) as buckets:
        buckets.declare("inside", 1000, "float32")
        buckets.register("outside", registered)
        buckets.commit()
        inside = torch.from_dlpack(buckets.gradient(0))
        mean = total_of(comm) / comm.size
        for step in range(2):
            with never_waiting(step > 0 and orders_streams(comm)):
                buckets.begin(scaler=scaler)
                inside.copy_(own_values(comm) * scale)
                registered.copy_(scale)
                buckets.ready(0)
                buckets.ready(1)
                buckets.finish()
                assert buckets.peek().total_weight == comm.size
                scaler.update_on_device(buckets.device_statistics())
            assert_equal(inside, mean)
            assert_equal(registered, torch.ones(3))
        squares = mean.double().square().sum().item() + 3
        assert buckets.result().sum_of_squares == pytest.approx(squares)
        assert torch.from_dlpack(buckets.device_statistics())[0].item() == pytest.approx(squares)
    assert scaler.scale == scale.item() == 32


def passes_over_tensors(comm):
    values, narrow = torch.full((4,), 8.0, device=GPU), torch.empty(4, device=GPU).bfloat16()
    assert libddp.scale_tensors([values], 0.5).norm == 8
    scaler, found = libddp.LossScaler(2), torch.empty(3, dtype=torch.float64, device=GPU)
    scaler.move(0)
    assert libddp.scale_tensors([values], unscale=scaler, statistics=found) is None
    assert found[:2].tolist() == [16, 2]
    libddp.clip_tensors([values], 1.5, found, by="value")
    assert libddp.copy_tensors([values], [narrow], 2).max_abs == 3
    values[1] = math.nan
    assert libddp.scale_tensors({"a": narrow, "b": values}).name == "b"
    comm.check_replicas({"on the GPU": narrow, "on the host": np.ones(3)})


def refusals(comm):
    values, on_host = own_values(comm), np.ones(1000, np.float32)
    with pytest.raises(libddp.ArgumentError, match=r"(?i)host|not .*device"):
        comm.allreduce(Interface(values, data=(on_host.ctypes.data, False)))
    with pytest.raises(libddp.ArgumentError, match="out is on the host, but the call is for CUDA"):
        comm.allreduce(values, out=on_host)
    with pytest.raises(libddp.ArgumentError, match="device 0, but the call is for CUDA device 99"):
        comm.allreduce(values, device=99)
    with pytest.raises(libddp.Error, match="99"):
        comm.allreduce(Interface(values), device=99)
    with pytest.raises(libddp.ResourceError, match=r"(?i)memory"):
        comm.alloc(1 << 44, device=0)
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        values.add_(0)
        with pytest.raises(libddp.UnsupportedError, match=r"(?i)captur"):
            comm.allreduce(values)
    comm.allreduce(values)
    assert_equal(values, total_of(comm))


CASES = [
    every_kind_of_array,
    streams,
    the_host_goes_on,
    arrays_live_while_in_use,
    closing_finishes_what_a_stream_awaits,
    device_memory,
    buckets_and_scaler,
    passes_over_tensors,
    refusals,
]


def run_job(transport):
    share_the_card(transport)

    def connect():
        comm = libddp.Communicator()
        assert comm.device_transport is None
        comm.attach_device(0)
        assert comm.size == 1 or comm.device_transport == transport
        return comm, comm

    run_cases(CASES, connect)


@pytest.mark.parametrize(("size", "transport"), ALL_LAYOUTS)
def test_the_binding(run_ranks, size, transport):
    run_ranks(size, run_job, transport)


UNTOUCHED = """
import ctypes
import libddp, libddp.torch

libddp.world().allreduce(bytearray(8))
driver, number, flags = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_uint()
not_initialised = 3
assert driver.cuDeviceGetCount(ctypes.byref(number)) == not_initialised
info = libddp.device_info()
assert info.device_count > 0 and info.has_kernels and info.transport_version > 0, info
assert driver.cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(number)) == 0
assert not number.value, "there is a context"
"""


def test_importing_leaves_the_driver_alone_and_asking_makes_no_context():
    subprocess.run([sys.executable, "-c", UNTOUCHED], check=True, timeout=100)
