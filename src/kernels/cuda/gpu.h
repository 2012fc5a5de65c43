/* A CUDA device, through a driver that is loaded when it is first needed. A failure's message names
 * the device, the cause and the remedy. Any call but gpu_mark_is_passed may block while another
 * thread of the process waits for the device. */
#ifndef DDP_KERNELS_CUDA_GPU_H
#define DDP_KERNELS_CUDA_GPU_H

#ifndef __cplusplus
#include <stdatomic.h>
#endif
#include <stdbool.h>

#include "ddp_abi.h"

/* One for each index in the process, which lives for ever. */
typedef struct gpu gpu;
typedef void *gpu_stream;
typedef struct gpu_event gpu_event;

enum { GPU_MOST_DEVICES = 64, GPU_UUID_BYTES = 16 };

/* Fills in what concerns the driver and the kernels. Creates no context. */
void gpu_describe(ddp_device_info *info);

/* Needs no driver. */
bool gpu_is_built_with_kernels(void);

/* Retains the device's primary context, and no other's. Cheap from the second time on.
 * DDP_ERROR_UNSUPPORTED without a driver, DDP_ERROR_ARGUMENT for an index that it does not have,
 * and DDP_ERROR_FORKED in the child of a process that had loaded it. */
ddp_status gpu_open(int32_t index, const char *function, gpu **opened);

/* Opens the device that a pointer belongs to. DDP_ERROR_ARGUMENT if it is none's. */
ddp_status gpu_open_owner(const void *data, const char *function, gpu **opened);

int32_t gpu_index(const gpu *self);
const unsigned char *gpu_uuid(const gpu *self);

/* Makes the context current on this thread, until gpu_leave restores the one before. They nest.
 * Every function below needs that. */
ddp_status gpu_enter(gpu *self);
void gpu_leave(gpu *self);

/* DDP_ERROR_ARGUMENT unless `data` is this device's or managed memory, or `bytes` is 0. */
ddp_status gpu_check_memory(gpu *self, const void *data, size_t bytes, const char *function,
                            const char *argument);

/* The same for a list of buffers, which often share an allocation. `known` starts zeroed, spares
 * the driver's look-up for those, and must not outlive the list's check. */
typedef struct gpu_range {
    uintptr_t start;
    size_t bytes;
} gpu_range;
ddp_status gpu_check_memory_near(gpu *self, gpu_range *known, const void *data, size_t bytes,
                                 const char *function, const char *argument);

/* DDP_ERROR_ARGUMENT for another device's stream, DDP_ERROR_UNSUPPORTED for one that captures. */
ddp_status gpu_check_stream(gpu *self, gpu_stream stream, const char *function);

/* DDP_ERROR_DEVICE if a kernel has faulted, after which the device finishes nothing. */
ddp_status gpu_check_health(gpu *self);

/* Neither is zeroed. Pinned memory has the same address on the device. DDP_ERROR_RESOURCE says how
 * much is free. Freeing waits for the whole device, and accepts NULL. */
ddp_status gpu_allocate(gpu *self, size_t bytes, void **data);
void gpu_free(gpu *self, void *data);
ddp_status gpu_allocate_pinned(gpu *self, size_t bytes, void **data);
void gpu_free_pinned(gpu *self, void *data);

/* Of the highest priority, and independent of the default stream. Destroy accepts NULL. */
ddp_status gpu_stream_create(gpu *self, gpu_stream *created);
void gpu_stream_destroy(gpu *self, gpu_stream stream);
ddp_status gpu_event_create(gpu *self, gpu_event **created);
void gpu_event_destroy(gpu *self, gpu_event *event);

/* These block the host. */
ddp_status gpu_stream_synchronize(gpu *self, gpu_stream stream);
ddp_status gpu_event_synchronize(gpu *self, gpu_event *event);
ddp_status gpu_synchronize(gpu *self);

/* These take a place in a stream. */
ddp_status gpu_event_record(gpu *self, gpu_event *event, gpu_stream stream);
ddp_status gpu_stream_wait(gpu *self, gpu_stream stream, gpu_event *event);
ddp_status gpu_copy(gpu *self, void *to, const void *from, size_t bytes, gpu_stream stream);
ddp_status gpu_zero(gpu *self, void *data, size_t bytes, gpu_stream stream);
ddp_status gpu_store(gpu *self, void *word, uint32_t value, gpu_stream stream);

/* A word of pinned memory to which a stream writes a number on its way. Unlike an event, it is read
 * without the driver, whose lock a thread that waits for a stuck kernel may hold. */
#ifdef __cplusplus
typedef uint32_t gpu_mark;
#else
typedef _Atomic uint32_t gpu_mark;
#endif
ddp_status gpu_mark_set(gpu *self, gpu_mark *mark, uint32_t number, gpu_stream stream);

static inline bool gpu_mark_is_passed(const gpu_mark *mark, uint32_t number) {
    return (int32_t)(__atomic_load_n((const uint32_t *)mark, __ATOMIC_ACQUIRE) - number) >= 0;
}

#endif
