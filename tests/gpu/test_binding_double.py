"""The binding's device paths, against the test doubles of the CUDA driver and NCCL."""

import ctypes
import gc
import os
import weakref
from pathlib import Path

import numpy as np
import pytest
from shared_support import eventually

import libddp
from libddp.pipeline._channel import Block, Parcel
from libddp.pipeline._grid import Grid
from libddp.pipeline._runner import Runner, Tally

BUILD = Path(__file__).parents[2] / "build" / "release"
DRIVER, NCCL = BUILD / "lib" / "libcuda_double.so", BUILD / "tests" / "nccl_double" / "libnccl.so.2"


@pytest.fixture
def run(run_ranks, tmp_path):
    assert NCCL.exists(), f"{NCCL} is missing. Run `scripts/test python`."
    env = {"LIBDDP_CUDA_LIBRARY": DRIVER, "LIBDDP_NCCL_LIBRARY": NCCL, "LIBDDP_TIMEOUT": 20}
    env["NCCL_DOUBLE_FOLDER"] = tmp_path
    return lambda size, function, *args: run_ranks(size, start, function, *args, env=env)


class Double:
    def __init__(self):
        self.library = ctypes.CDLL(str(DRIVER))

    def __getattr__(self, name):
        function = getattr(self.library, f"cuda_double_{name}")
        function.restype = ctypes.c_void_p
        return lambda *arguments: function(*map(ctypes.c_size_t, arguments))

    def view(self, array):
        """The host's window on an array of the device."""
        interface = array.__cuda_array_interface__
        dtype = np.dtype(interface["typestr"])
        size = interface["shape"][0] * dtype.itemsize
        address = self.host_view(interface["data"][0], size)
        return np.frombuffer((ctypes.c_char * size).from_address(address), dtype)

    def array(self, values, device=0, **changes):
        values = np.asarray(values, changes.pop("dtype", np.float32))
        data = self.allocate(device, values.nbytes), False
        array = Array({"shape": values.shape, "typestr": values.dtype.str, "data": data} | changes)
        self.view(array)[:] = values
        return array

    def read(self, array, stream=0):
        self.synchronize(0, stream)
        return self.view(array).tolist()


class Array:
    def __init__(self, interface):
        self.__cuda_array_interface__ = interface


class Exporter:
    """Has only DLPack, and notes the streams that it is given."""

    def __init__(self, memory):
        self.memory, self.streams = memory, []

    def __dlpack__(self, stream=None, **options):
        self.streams.append(stream)
        return self.memory.__dlpack__(**options)


def start(function, transport="staged"):
    if transport == "nccl":
        os.environ["CUDA_DOUBLE_DEVICES"] = f"of rank {os.environ['RANK']}"
    comm = libddp.world()
    function(Double(), comm)
    assert comm.size == 1 or comm.device_transport == transport


def reduce_each_kind(double, comm):
    stream = double.stream_create(0)
    assert comm.device_transport is None
    array = double.array([1, comm.rank], stream=stream)
    comm.allreduce(array)
    assert double.read(array, stream) == [2, 1]

    memory = comm.alloc(8, device=0)
    double.view(memory).view(np.float32)[:] = 1
    exporter = Exporter(memory)
    for each in memory, memory.__dlpack__(), memory.__dlpack__(max_version=(1, 0)), exporter:
        comm.allreduce(each, dtype="float32", stream=stream)
    comm.synchronize()
    assert double.view(memory).view(np.float32).tolist() == [16, 16]
    assert exporter.streams[-1] == stream

    blocks, received = [double.array([0]), double.array([0, 0])], double.array([0, 0])
    with comm.group() as group:
        group.allgatherv(double.array([comm.rank + 1] * (comm.rank + 1)), blocks)
        group.send(double.array([comm.rank, 7]), 1 - comm.rank)
        group.recv(received, 1 - comm.rank, 0)
    assert [double.read(each) for each in (*blocks, received)] == [[1], [2, 2], [1 - comm.rank, 7]]


@pytest.mark.parametrize("transport", ["nccl", "staged"])
def test_each_kind_of_array_is_reduced(run, transport):
    run(2, reduce_each_kind, transport)


def hold_arrays(double, comm):
    stream, waiter = double.stream_create(0), double.stream_create(0)
    comm.attach_device(0)
    array, out, more = double.array([3]), double.array([0]), double.array([0])
    alive = weakref.ref(array)
    double.hold(0, stream)
    comm.allreduce(array, out=out, stream=stream)
    work = comm.allreduce(array, out=more, stream=stream, async_op=True)
    work.wait_on_stream(waiter)
    del array
    gc.collect()
    assert alive() is not None and not work.test() and double.view(out)[0] == 0
    double.release(0, stream)
    assert double.read(more, waiter) == double.read(out, stream) == [3]
    assert work.wait()
    eventually(lambda: alive() is None)

    double.set_lag(20_000)
    comm.allreduce(double.array([5]), out=out, stream=stream)
    comm.close()
    assert double.view(out)[0] == 5


def test_arrays_are_held_until_the_device_is_done_and_closing_waits_for_it(run):
    run(1, hold_arrays)


def take_a_step(double, comm):
    scaler, registered = libddp.LossScaler(8, growth_interval=1), double.array([24, 32])
    scale, stream = scaler.move(0), double.stream_create(0)
    with libddp.Buckets(comm, device=0) as buckets:
        buckets.declare("inside", 1, "float32")
        buckets.register("outside", registered)
        buckets.commit()
        buckets.set_stream(stream)
        double.view(inside := buckets.gradient(0))[:] = 16 * 12 * comm.rank
        buckets.begin(scaler=scaler)
        buckets.ready(0)
        buckets.ready(1)
        buckets.finish()
        assert buckets.peek().not_finite is None and buckets.peek().total_weight == 2
        assert buckets.result().sum_of_squares == 13 * 13
        statistics = buckets.device_statistics()
        scaler.update_on_device(statistics, stream=stream)
        libddp.clip_tensors([inside], 2, statistics, by="value", stream=stream)
    assert [double.read(each, stream) for each in (inside, registered, scale)] == [
        [2],
        [3, 4],
        [16],
    ]
    found = double.array([0, 0, 0], dtype=np.float64)
    assert libddp.scale_tensors([registered], 32, unscale=scaler, statistics=found) is None
    assert double.read(found)[:2] == [100, 8]


@pytest.mark.parametrize("transport", ["nccl", "staged"])
def test_a_step_with_a_scaler(run, transport):
    run(2, take_a_step, transport)


def refuse(double, comm):
    array, on_host = double.array([1, 2]), np.ones(2, np.float32)
    interface = array.__cuda_array_interface__
    for bad, options, message in [
        (Array(interface | {"data": (on_host.ctypes.data, False)}), {}, "(?i)host"),
        (double.array([1], device=1), {}, "lies on CUDA device 1"),
        (array, {"out": on_host}, "out is on the host, but the call is for CUDA device 0"),
        (on_host, {"device": 0}, "array is on the host"),
        (array, {"stream": "default"}, "Pass a CUDA stream"),
        (Array(interface | {"stream": 1}), {"stream": double.stream_create(0)}, "not the call's"),
        (Array(interface | {"strides": (8,)}), {}, "not C-contiguous"),
        (Array(interface | {"data": (interface["data"][0], True)}), {}, "read-only"),
        (Array(interface | {"typestr": ">f4"}), {}, "byte order"),
        (Array(interface | {"mask": array}), {}, "mask"),
    ]:
        with pytest.raises(libddp.ArgumentError, match=message):
            comm.allreduce(bad, **options)
    with pytest.raises(libddp.ArgumentError, match="3 float64"):
        libddp.scale_tensors([array], statistics=array)
    with pytest.raises(BufferError, match="from_dlpack"):
        memoryview(comm.alloc(8, device=0))
    double.limit_memory(0, 1 << 20)
    with pytest.raises(libddp.ResourceError):
        comm.alloc(2 << 20, device=0)
    comm.allreduce(array)
    comm.synchronize()
    double.fault(0)
    with pytest.raises(libddp.DeviceError):
        libddp.scale_tensors([array])


def test_bad_arrays_and_a_failed_device_are_reported(run):
    run(1, refuse)


class DoublingStage:
    """Both sides of what a framework gives the pipeline's runner. Its sizes keep changing."""

    has_device = True

    def __init__(self, double):
        self.double, self.seen = double, []

    def stream(self):
        return 0

    def allocate(self, nbytes, is_on_device):
        return (
            self.double.array([0] * nbytes, dtype=np.uint8) if is_on_device else bytearray(nbytes)
        )

    def lend(self, array):
        return array

    def relay(self, parcel, first):
        values = self.double.read(parcel.blocks[0].array) if isinstance(parcel, Parcel) else first
        self.seen.append(values)
        doubled = self.double.array([2 * value for value in values], dtype=np.uint8)
        return Parcel(None, [Block(doubled, len(values), True), Block(b"on the host", 11)])

    def forward(self, index, rows, activations):
        return self.relay(activations, [1] * (index + 1))

    def finish(self, index, rows, activations):
        self.relay(activations, None)
        return 1.0

    def backward(self, index, gradients):
        return self.relay(gradients, [3] * (9 - index))

    def loss_sum(self):
        return 0.0


def run_a_pipeline(double, comm):
    comm.attach_device(0)
    grid, stage = Grid(comm, comm.size), DoublingStage(double)
    grid.stage_comm.attach_device(0)
    runner = Runner(grid, stage, micro_batches=5)
    for kind in "1f1b", "gpipe":
        stage.seen.clear()
        rows = runner.begin(kind, lambda: (5, None))
        assert runner.run(kind, rows, stage, Tally()).end().weight == 5
        expected = [[2**comm.rank] * (index + 1) for index in range(5)]
        expected += [[3 * 2 ** (2 - comm.rank)] * (9 - index) for index in range(5)]
        assert sorted(stage.seen) == sorted(expected)


@pytest.mark.parametrize("transport", ["nccl", "staged"])
def test_a_pipeline_passes_arrays_of_changing_sizes_between_devices(run, transport):
    run(3, run_a_pipeline, transport)
