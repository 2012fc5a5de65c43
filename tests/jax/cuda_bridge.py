"""Runs the CUDA handlers with no GPU, on the test double of the driver.

XLA's CPU backend calls a stand-in, which moves the buffers to the double's device and hands the
call on with a stream. The inputs arrive late in that stream, and the results are read after it.
"""

import ctypes
import math
import os
from ctypes import CFUNCTYPE, POINTER, Structure, c_int, c_int64, c_size_t, c_void_p

import jax

from libddp.jax import _average, _handlers, _primitive, _sets

# The double has only the functions that the library itself calls.
DRIVER_SOURCE = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <string.h>
int cuda_double_current_device(void);
static int get_device(int *device) { return (*device = cuda_double_current_device()) < 0; }
int cuGetProcAddress_v2(const char *name, void **found, int version, uint64_t flags, int *detail) {
    __typeof__(cuGetProcAddress_v2) *next = dlsym(RTLD_NEXT, __func__);
    if (strcmp(name, "cuCtxGetDevice") || version != 2000)
        return next(name, found, version, flags, detail);
    *found = get_device;
    return 0;
}
"""
DEVICE = 1  # not the default one
# By XLA's number for each dtype. A token has no bytes.
ITEM_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 2, 8: 4, 9: 8, 10: 2, 11: 4, 12: 8}
ITEM_BYTES |= {15: 8, 16: 2, 17: 0, 18: 16, 20: 1}
HEAD = [("struct_size", c_size_t), ("extensions", c_void_p)]
API_WORDS, GET_STREAM = 11, 10


class Buffer(Structure):
    _fields_ = (
        *HEAD,
        ("dtype", c_int),
        ("data", c_void_p),
        ("rank", c_int64),
        ("dims", POINTER(c_int64)),
    )


class Buffers(Structure):
    _fields_ = (*HEAD, ("count", c_int64), ("types", c_void_p), ("each", POINTER(POINTER(Buffer))))

    def with_data(self):
        buffers = [self.each[i].contents for i in range(self.count)]
        sizes = [math.prod(b.dims[: b.rank]) * ITEM_BYTES[b.dtype] for b in buffers]
        return [(b, b.data, size) for b, size in zip(buffers, sizes, strict=True) if size]


class Frame(Structure):
    _fields_ = (
        *HEAD,
        ("api", c_void_p),
        ("context", c_void_p),
        ("stage", c_int),
        ("operands", Buffers),
        ("results", Buffers),
    )


def double(name, *arguments):
    function = ctypes.CDLL(os.environ["LIBDDP_CUDA_LIBRARY"])[f"cuda_double_{name}"]
    function.restype = c_void_p
    return function(*(c_size_t(each) if isinstance(each, int) else each for each in arguments))


def driver(name, version, *arguments):
    found = c_void_p()
    find = ctypes.CDLL(os.environ["LIBDDP_CUDA_LIBRARY"]).cuGetProcAddress_v2
    find(name.encode(), ctypes.byref(found), version, c_int64(0), None)
    assert CFUNCTYPE(c_int, *[c_void_p] * len(arguments))(found.value)(*arguments) == 0


def run_on_device(handler, frame, context, stream):
    @CFUNCTYPE(c_void_p, POINTER(c_void_p))
    def get_stream(request):
        request[3] = stream

    operands, results = frame.operands.with_data(), frame.results.with_data()
    sizes = {host: size for _, host, size in operands + results}
    places = {host: double("allocate", DEVICE, size) for host, size in sizes.items()}
    views = {host: double("host_view", places[host], size) for host, size in sizes.items()}

    @CFUNCTYPE(None, c_void_p)
    def upload(_):
        for _, host, size in operands:
            ctypes.memmove(views[host], host, size)

    xla_api = frame.api
    api = (c_void_p * API_WORDS).from_buffer_copy(ctypes.string_at(xla_api, 8 * API_WORDS))
    api[GET_STREAM] = ctypes.cast(get_stream, c_void_p)
    frame.api = ctypes.addressof(api)
    for buffer, host, _ in operands + results:
        buffer.data = places[host]

    double("enqueue", DEVICE, stream, upload, None)
    driver("cuCtxPushCurrent", 4000, context)
    error = handler(ctypes.byref(frame))
    driver("cuCtxPopCurrent", 4000, ctypes.byref(c_void_p()))
    double("synchronize", DEVICE, stream)

    frame.api = xla_api
    for buffer, host, _ in operands + results:
        buffer.data = host
    for _, host, size in results:
        ctypes.memmove(host, views[host], size)
    for place in places.values():
        double("free", place)
    return error


stand_ins = []  # XLA keeps only their addresses


def install():
    double("set_lag", 200)
    context, stream = c_void_p(), double("stream_create", DEVICE)
    driver("cuInit", 2000, 0)
    driver("cuDevicePrimaryCtxRetain", 7000, ctypes.byref(context), DEVICE)
    _primitive._TARGET, _average._TARGET = "bridge_collective", "bridge_average"
    _sets._TARGETS.update({name: f"bridge_{name}" for name in _sets._TARGETS})
    for name in ("collective", "average", *_sets._TARGETS):
        handler = _handlers._library[f"ddp_jax_{name}_cuda"]
        handler.restype = c_void_p

        @CFUNCTYPE(c_void_p, POINTER(Frame))
        def stand_in(frame, handler=handler):
            if frame.contents.extensions:  # XLA only asks for the version
                return handler(frame)
            return run_on_device(handler, frame.contents, context, stream)

        stand_ins.append(stand_in)
        jax.ffi.register_ffi_target(f"bridge_{name}", jax.ffi.pycapsule(stand_in))
