/* Opens devices, and makes them current. */
#include "kernels/cuda/device.h"

#include <pthread.h>

#include "base/status.h"

static gpu devices[GPU_MOST_DEVICES];
static pthread_mutex_t open_lock = PTHREAD_MUTEX_INITIALIZER;

/* A bit for each gpu_enter that has not been left, the latest lowest: set if it pushed a context.
 */
static _Thread_local uint64_t pushes;

/* These leave the context unusable. */
static bool is_fault(cuda_result result) {
    return result == DRIVER_ILLEGAL_ADDRESS || result == DRIVER_LAUNCH_TIMEOUT ||
           result == DRIVER_ASSERTION ||
           (result >= DRIVER_STACK_ERROR && result <= DRIVER_LAUNCH_FAILED);
}

ddp_status gpu_fail(const gpu *self, cuda_result result, const char *action) {
    bool is_full = result == DRIVER_OUT_OF_MEMORY;
    const char *remedy = "Check the device with nvidia-smi.";
    if (is_full) remedy = "Free some of its memory, such as a framework's cache.";
    if (is_fault(result)) {
        remedy = "A kernel of this process has faulted, perhaps long before. Restart the process, "
                 "and find the kernel with CUDA_LAUNCH_BLOCKING=1 or compute-sanitizer.";
    }
    return status_fail(is_full ? DDP_ERROR_RESOURCE : DDP_ERROR_DEVICE,
                       "CUDA device %d: cannot %s: %s. %s", self->index, action,
                       driver_explain(result), remedy);
}

static ddp_status open_device(gpu *self, int32_t index) {
    self->index = index;
    cuda_result result = driver.cuDeviceGet(&self->handle, index);
    if (result == DRIVER_OK) result = driver.cuDeviceGetUuid(&self->uuid, self->handle);
    if (result == DRIVER_OK) result = driver.cuDevicePrimaryCtxRetain(&self->context, self->handle);
    if (result != DRIVER_OK) return gpu_fail(self, result, "get its primary context");
    ddp_status status = gpu_enter(self);
    if (status == DDP_OK) {
        status = gpu_stream_create(self, &self->idle_stream);
        gpu_leave(self);
    }
    if (status != DDP_OK) driver.cuDevicePrimaryCtxRelease(self->handle);
    self->is_open = status == DDP_OK;
    return status;
}

ddp_status gpu_open(int32_t index, const char *function, gpu **opened) {
    ddp_status status = driver_load(function);
    if (status != DDP_OK) return status;
    int32_t count = driver_describe()->device_count;
    if (count > GPU_MOST_DEVICES) count = GPU_MOST_DEVICES;
    if (index < 0 || index >= count) {
        return status_fail(DDP_ERROR_ARGUMENT,
                           "%s: there is no CUDA device %d. This process sees %d, so pass an index "
                           "from 0 to %d, or change CUDA_VISIBLE_DEVICES.",
                           function, index, count, count - 1);
    }
    gpu *self = &devices[index];
    if (!atomic_load_explicit(&self->is_open, memory_order_acquire)) {
        pthread_mutex_lock(&open_lock);
        if (!self->is_open) status = open_device(self, index);
        pthread_mutex_unlock(&open_lock);
        if (status != DDP_OK) return status_fail(status, "%s: %s", function, status_message());
    }
    *opened = self;
    return DDP_OK;
}

int32_t gpu_index(const gpu *self) { return self->index; }
const unsigned char *gpu_uuid(const gpu *self) { return self->uuid.bytes; }

ddp_status gpu_enter(gpu *self) {
    if (driver_is_inherited()) return driver_load("libddp");
    cuda_context *current = NULL;
    cuda_result result = driver.cuCtxGetCurrent(&current);
    bool must_push = current != self->context;
    if (result == DRIVER_OK && must_push) result = driver.cuCtxPushCurrent(self->context);
    if (result != DRIVER_OK) return gpu_fail(self, result, "make its context current");
    pushes = pushes << 1 | must_push;
    return DDP_OK;
}

void gpu_leave(gpu *self) {
    (void)self;
    cuda_context *popped = NULL;
    if (pushes & 1) driver.cuCtxPopCurrent(&popped);
    pushes >>= 1;
}

ddp_status gpu_check_health(gpu *self) {
    /* In the default mode, a query would spoil a graph that another thread is capturing. */
    int mode = DRIVER_CAPTURE_MODE_RELAXED;
    bool is_relaxed = driver.cuThreadExchangeStreamCaptureMode(&mode) == DRIVER_OK;
    cuda_result result = driver.cuStreamQuery(self->idle_stream);
    if (is_relaxed) driver.cuThreadExchangeStreamCaptureMode(&mode);
    return result == DRIVER_NOT_READY ? DDP_OK : gpu_status(self, result, "go on");
}

ddp_status gpu_synchronize(gpu *self) {
    return gpu_status(self, driver.cuCtxSynchronize(), "finish its work");
}
