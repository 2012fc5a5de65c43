#include "comm/device/memory.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "base/status.h"
#include "kernels/cuda/gpu.h"

typedef struct allocation {
    struct allocation *next;
    void *data;
    int32_t index;
} allocation;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static allocation *_Atomic allocations;

/* On a stream of its own: the default one may be waiting for another rank. */
static ddp_status allocate_zeroed(gpu *device, size_t bytes, void **data) {
    gpu_stream stream = NULL;
    ddp_status status = gpu_allocate(device, bytes, data);
    if (status != DDP_OK) return status;
    status = gpu_stream_create(device, &stream);
    if (status == DDP_OK) status = gpu_zero(device, *data, bytes, stream);
    if (status == DDP_OK) status = gpu_stream_synchronize(device, stream);
    gpu_stream_destroy(device, stream);
    if (status != DDP_OK) gpu_free(device, *data);
    return status;
}

ddp_status device_memory_allocate(int32_t index, size_t bytes, const char *function, void **data) {
    allocation *made = calloc(1, sizeof *made);
    if (!made) return status_fail_errno(ENOMEM, "Cannot allocate a GPU's memory");
    gpu *device = NULL;
    ddp_status status = gpu_open(index, function, &device);
    if (status == DDP_OK) status = gpu_enter(device);
    if (status == DDP_OK) {
        status = allocate_zeroed(device, size_max(bytes, 1), &made->data);
        gpu_leave(device);
    }
    if (status != DDP_OK) {
        free(made);
        return status;
    }
    *data = made->data;
    made->index = index;
    pthread_mutex_lock(&lock);
    made->next = allocations;
    allocations = made;
    pthread_mutex_unlock(&lock);
    return DDP_OK;
}

static allocation *take_out(const void *data) {
    pthread_mutex_lock(&lock);
    allocation *before = NULL;
    allocation *found = allocations;
    for (; found && found->data != data; found = found->next) before = found;
    if (found && before) before->next = found->next;
    if (found && !before) allocations = found->next;
    pthread_mutex_unlock(&lock);
    return found;
}

bool device_memory_free(void *data, ddp_status *status) {
    allocation *found = allocations ? take_out(data) : NULL;
    if (!found) return false;
    gpu *device = NULL;
    *status = gpu_open(found->index, "ddp_mem_free", &device);
    if (*status == DDP_OK) *status = gpu_enter(device);
    if (*status == DDP_OK) {
        gpu_free(device, data);
        gpu_leave(device);
    }
    free(found);
    return true;
}
