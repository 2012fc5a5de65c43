/* Allocates a device's memory, and recognises it. */
#include "base/status.h"
#include "kernels/cuda/device.h"

typedef struct {
    unsigned type, is_managed;
    int device;
    cuda_address start;
    size_t bytes;
} pointer_facts;

/* By the device's index and not by context, which mapped ranges and pools do not have. */
static cuda_result look_up(cuda_address address, pointer_facts *facts) {
    *facts = (pointer_facts){0};
    int attributes[] = {DRIVER_POINTER_MEMORY_TYPE, DRIVER_POINTER_IS_MANAGED,
                        DRIVER_POINTER_DEVICE, DRIVER_POINTER_RANGE_START,
                        DRIVER_POINTER_RANGE_BYTES};
    void *values[] = {&facts->type, &facts->is_managed, &facts->device, &facts->start,
                      &facts->bytes};
    return driver.cuPointerGetAttributes(sizeof attributes / sizeof *attributes, attributes, values,
                                         address);
}

static bool is_on_a_device(const pointer_facts *facts) {
    return facts->type == DRIVER_MEMORY_DEVICE || facts->is_managed;
}

static bool is_reached_by(const gpu *self, const pointer_facts *facts) {
    return facts->is_managed || (is_on_a_device(facts) && facts->device == self->index);
}

static ddp_status refuse_host_memory(const void *data, const char *function, const char *argument) {
    return status_fail(DDP_ERROR_ARGUMENT,
                       "%s: %s (%p) is not CUDA device memory: it is host memory, or was freed. "
                       "Pass DDP_DEVICE_HOST for host memory, or copy the data to the device.",
                       function, argument, data);
}

ddp_status gpu_open_owner(const void *data, const char *function, gpu **opened) {
    ddp_status status = driver_load(function);
    if (status != DDP_OK) return status;
    pointer_facts facts;
    if (look_up(address_of(data), &facts) != DRIVER_OK || !is_on_a_device(&facts))
        return refuse_host_memory(data, function, "the pointer");
    return gpu_open(facts.device, function, opened);
}

static bool holds(const gpu_range *range, uintptr_t start, size_t bytes) {
    size_t offset = start - range->start;
    return offset < range->bytes && bytes <= range->bytes - offset;
}

ddp_status gpu_check_memory_near(gpu *self, gpu_range *known, const void *data, size_t bytes,
                                 const char *function, const char *argument) {
    uintptr_t start = (uintptr_t)data;
    if (bytes == 0 || holds(known, start, bytes)) return DDP_OK;
    pointer_facts facts;
    cuda_result result = look_up(start, &facts);
    if (result != DRIVER_OK && result != DRIVER_INVALID_VALUE)
        return gpu_fail(self, result, "look up a pointer");
    if (!is_on_a_device(&facts)) return refuse_host_memory(data, function, argument);
    if (!is_reached_by(self, &facts)) {
        return status_fail(DDP_ERROR_ARGUMENT,
                           "%s: %s (%p) lies on CUDA device %d, but the call is for device %d. "
                           "Pass that device's index, or move the data.",
                           function, argument, data, facts.device, self->index);
    }
    *known = (gpu_range){facts.start, facts.bytes};
    if (holds(known, start, bytes)) return DDP_OK;
    /* An allocator that maps memory itself may lay one buffer across several ranges. */
    if (start + bytes > start && look_up(start + bytes - 1, &facts) == DRIVER_OK &&
        is_reached_by(self, &facts))
        return DDP_OK;
    return status_fail(DDP_ERROR_ARGUMENT,
                       "%s: %s (%p) needs %zu bytes, but its allocation on CUDA device %d ends "
                       "after %zu. Check the count and the dtype.",
                       function, argument, data, bytes, self->index,
                       (size_t)(known->start + known->bytes - start));
}

ddp_status gpu_check_memory(gpu *self, const void *data, size_t bytes, const char *function,
                            const char *argument) {
    return gpu_check_memory_near(self, &(gpu_range){0}, data, bytes, function, argument);
}

ddp_status gpu_allocate(gpu *self, size_t bytes, void **data) {
    cuda_address address = 0;
    cuda_result result = driver.cuMemAlloc(&address, bytes ? bytes : 1);
    *data = result == DRIVER_OK ? (void *)(uintptr_t)address : NULL;
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    if (result != DRIVER_OUT_OF_MEMORY ||
        driver.cuMemGetInfo(&free_bytes, &total_bytes) != DRIVER_OK)
        return gpu_status(self, result, "allocate memory");
    return status_fail(DDP_ERROR_RESOURCE,
                       "CUDA device %d is out of memory: %zu bytes are needed, and %zu of %zu are "
                       "free. Free some, such as a framework's cache, or use smaller buffers.",
                       self->index, bytes, free_bytes, total_bytes);
}

void gpu_free(gpu *self, void *data) {
    if (!data) return;
    /* The driver does not promise to wait. */
    (void)self;
    driver.cuCtxSynchronize();
    driver.cuMemFree(address_of(data));
}

ddp_status gpu_allocate_pinned(gpu *self, size_t bytes, void **data) {
    cuda_result result = driver.cuMemHostAlloc(data, bytes ? bytes : 1,
                                               DRIVER_PINNED_PORTABLE | DRIVER_PINNED_MAPPED);
    if (result != DRIVER_OK) *data = NULL;
    if (result != DRIVER_OUT_OF_MEMORY) return gpu_status(self, result, "pin host memory");
    return status_fail(DDP_ERROR_RESOURCE,
                       "CUDA device %d: cannot pin %zu bytes of host memory. Free some, or raise "
                       "the limit (ulimit -l, or the container's).",
                       self->index, bytes);
}

void gpu_free_pinned(gpu *self, void *data) {
    if (!data) return;
    (void)self;
    driver.cuCtxSynchronize();
    driver.cuMemFreeHost(data);
}
