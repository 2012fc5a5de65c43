/* What this folder's files share about an open device. */
#ifndef DDP_KERNELS_CUDA_DEVICE_H
#define DDP_KERNELS_CUDA_DEVICE_H

#include "kernels/cuda/driver.h"
#include "kernels/cuda/gpu.h"

struct gpu {
    atomic_bool is_open;
    int32_t index;
    cuda_device handle;
    cuda_context *context;
    cuda_uuid uuid;
    gpu_stream idle_stream; /* asked whether the device has faulted */
    atomic_bool lacks_stream_writes;
};

/* `action` completes "cannot ...". */
ddp_status gpu_fail(const gpu *self, cuda_result result, const char *action);

static inline ddp_status gpu_status(const gpu *self, cuda_result result, const char *action) {
    return result == DRIVER_OK ? DDP_OK : gpu_fail(self, result, action);
}

static inline cuda_address address_of(const void *data) { return (uintptr_t)data; }

#endif
