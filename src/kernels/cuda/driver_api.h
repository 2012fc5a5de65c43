/* The part of the CUDA driver's ABI that libddp uses, so that it builds without a toolkit. A test
 * compares all of this with NVIDIA's own headers. */
#ifndef DDP_KERNELS_CUDA_DRIVER_API_H
#define DDP_KERNELS_CUDA_DRIVER_API_H

#include <stddef.h>
#include <stdint.h>

typedef int cuda_result;
typedef int cuda_device;
typedef unsigned long long cuda_address;
typedef struct CUctx_st cuda_context;
typedef struct CUstream_st cuda_stream;
typedef struct CUevent_st cuda_event;
typedef struct CUmod_st cuda_module;
typedef struct CUfunc_st cuda_kernel;

typedef struct cuda_uuid {
    unsigned char bytes[16];
} cuda_uuid;

enum {
    DRIVER_OLDEST_VERSION = 12000,

    DRIVER_OK = 0,
    DRIVER_INVALID_VALUE = 1,
    DRIVER_OUT_OF_MEMORY = 2,
    DRIVER_NOT_INITIALIZED = 3,
    DRIVER_NO_DEVICE = 100,
    DRIVER_INVALID_DEVICE = 101,
    DRIVER_INVALID_CONTEXT = 201,
    DRIVER_NO_BINARY_FOR_GPU = 209,
    DRIVER_INVALID_HANDLE = 400,
    DRIVER_NOT_FOUND = 500,
    DRIVER_NOT_READY = 600,
    DRIVER_ILLEGAL_ADDRESS = 700,
    DRIVER_LAUNCH_TIMEOUT = 702,
    DRIVER_ASSERTION = 710,
    DRIVER_STACK_ERROR = 714, /* up to the next: illegal instructions and addresses */
    DRIVER_LAUNCH_FAILED = 719,
    DRIVER_NOT_SUPPORTED = 801,
    DRIVER_CAPTURE_IMPLICIT = 906,

    DRIVER_PROC_LEGACY_STREAM = 1,

    DRIVER_DEVICE_MAJOR = 75,
    DRIVER_DEVICE_MINOR = 76,

    DRIVER_POINTER_MEMORY_TYPE = 2,
    DRIVER_POINTER_IS_MANAGED = 8,
    DRIVER_POINTER_DEVICE = 9,
    DRIVER_POINTER_RANGE_START = 11,
    DRIVER_POINTER_RANGE_BYTES = 12,
    DRIVER_MEMORY_HOST = 1,
    DRIVER_MEMORY_DEVICE = 2,

    DRIVER_PINNED_PORTABLE = 1,
    DRIVER_PINNED_MAPPED = 2,

    DRIVER_STREAM_NON_BLOCKING = 1,
    DRIVER_STREAM_PER_THREAD = 2, /* the last of the handles that stand for default streams */
    DRIVER_EVENT_WITHOUT_TIMING = 2,
    DRIVER_CAPTURE_NONE = 0,
    DRIVER_CAPTURE_ACTIVE = 1,
    DRIVER_CAPTURE_MODE_RELAXED = 2,
};

typedef cuda_result (*cuda_find_fn)(const char *name, void **found, int version, uint64_t flags,
                                    int *outcome);

/* X(name, version, parameters). Later versions of some have other parameters under the same name.
 */
/* clang-format off */
#define CUDA_FUNCTIONS(X)                                                                          \
    X(cuInit, 2000, (unsigned flags))                                                              \
    X(cuDriverGetVersion, 2020, (int *version))                                                    \
    X(cuGetErrorName, 6000, (cuda_result result, const char **name))                               \
    X(cuGetErrorString, 6000, (cuda_result result, const char **text))                             \
    X(cuDeviceGetCount, 2000, (int *count))                                                        \
    X(cuDeviceGet, 2000, (cuda_device *device, int index))                                         \
    X(cuDeviceGetUuid, 11040, (cuda_uuid *uuid, cuda_device device))                               \
    X(cuDeviceGetAttribute, 2000, (int *value, int attribute, cuda_device device))                 \
    X(cuDevicePrimaryCtxRetain, 7000, (cuda_context **context, cuda_device device))                \
    X(cuDevicePrimaryCtxRelease, 11000, (cuda_device device))                                      \
    X(cuCtxGetCurrent, 4000, (cuda_context **context))                                             \
    X(cuCtxPushCurrent, 4000, (cuda_context *context))                                             \
    X(cuCtxPopCurrent, 4000, (cuda_context **context))                                             \
    X(cuCtxSynchronize, 2000, (void))                                                              \
    X(cuCtxGetStreamPriorityRange, 5050, (int *lowest, int *highest))                              \
    X(cuThreadExchangeStreamCaptureMode, 10010, (int *mode))                                       \
    X(cuPointerGetAttributes, 7000,                                                                \
      (unsigned count, int *attributes, void **values, cuda_address address))                      \
    X(cuMemGetInfo, 3020, (size_t *free_bytes, size_t *total_bytes))                               \
    X(cuMemAlloc, 3020, (cuda_address *address, size_t bytes))                                     \
    X(cuMemFree, 3020, (cuda_address address))                                                     \
    X(cuMemHostAlloc, 2020, (void **data, size_t bytes, unsigned flags))                           \
    X(cuMemFreeHost, 2000, (void *data))                                                           \
    X(cuMemcpyAsync, 4000,                                                                         \
      (cuda_address to, cuda_address from, size_t bytes, cuda_stream *stream))                     \
    X(cuMemsetD8Async, 3020,                                                                       \
      (cuda_address to, unsigned char value, size_t count, cuda_stream *stream))                   \
    X(cuMemsetD32Async, 3020,                                                                      \
      (cuda_address to, unsigned value, size_t count, cuda_stream *stream))                        \
    X(cuStreamCreateWithPriority, 5050, (cuda_stream **stream, unsigned flags, int priority))      \
    X(cuStreamDestroy, 4000, (cuda_stream *stream))                                                \
    X(cuStreamGetCtx, 9020, (cuda_stream *stream, cuda_context **context))                         \
    X(cuStreamIsCapturing, 10000, (cuda_stream *stream, int *capture))                             \
    X(cuStreamQuery, 2000, (cuda_stream *stream))                                                  \
    X(cuStreamSynchronize, 2000, (cuda_stream *stream))                                            \
    X(cuStreamWaitEvent, 3020, (cuda_stream *stream, cuda_event *event, unsigned flags))           \
    X(cuStreamWriteValue32, 11070,                                                                 \
      (cuda_stream *stream, cuda_address to, uint32_t value, unsigned flags))                      \
    X(cuEventCreate, 2000, (cuda_event **event, unsigned flags))                                   \
    X(cuEventDestroy, 4000, (cuda_event *event))                                                   \
    X(cuEventRecord, 2000, (cuda_event *event, cuda_stream *stream))                               \
    X(cuEventSynchronize, 2000, (cuda_event *event))                                               \
    X(cuModuleLoadData, 2000, (cuda_module **module, const void *image))                           \
    X(cuModuleUnload, 2000, (cuda_module *module))                                                 \
    X(cuModuleGetFunction, 2000, (cuda_kernel **kernel, cuda_module *module, const char *name))    \
    X(cuLaunchKernel, 4000,                                                                        \
      (cuda_kernel *kernel, unsigned blocks, unsigned blocks_y, unsigned blocks_z,                 \
       unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,            \
       cuda_stream *stream, void **arguments, void **extra))
/* clang-format on */

typedef struct cuda_functions {
/* NOLINTNEXTLINE(bugprone-macro-parentheses): a declaration */
#define CUDA_FIELD(name, version, parameters) cuda_result(*name) parameters;
    CUDA_FUNCTIONS(CUDA_FIELD)
#undef CUDA_FIELD
} cuda_functions;

#endif
