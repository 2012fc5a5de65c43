#include "train/tensors_on_device.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

#include "base/status.h"
#include "train/statistics.h"

/* Streams beyond so many share scratch, and then wait for each other's passes. */
enum { MOST_SCRATCHES_KEPT_APART = 8 };

/* What a pass needs for its statistics. Never freed, since that would wait for the device. */
typedef struct scratch {
    struct scratch *next;
    gpu_stream last_stream;
    gpu_event *last_use;
    gpu_workspace *workspace;
    ddp_device_statistics *pinned;
} scratch;

/* Of each device, the longest unused first. */
static scratch *scratches[GPU_MOST_DEVICES];
static pthread_mutex_t scratches_lock = PTHREAD_MUTEX_INITIALIZER;

static ddp_status create_scratch(gpu *device, scratch **created) {
    scratch *self = calloc(1, sizeof *self);
    if (!self) return status_fail_errno(ENOMEM, "Cannot prepare a pass over tensors");
    ddp_status status = gpu_workspace_create(device, &self->workspace);
    if (status == DDP_OK)
        status = gpu_allocate_pinned(device, sizeof *self->pinned, (void **)&self->pinned);
    if (status == DDP_OK) status = gpu_event_create(device, &self->last_use);
    if (status == DDP_OK) {
        *created = self;
        return DDP_OK;
    }
    gpu_workspace_destroy(device, self->workspace);
    gpu_free_pinned(device, self->pinned);
    free(self);
    return status;
}

/* Takes it off the list. NULL if a new one is better. */
static scratch *take_scratch(const gpu *device, gpu_stream stream) {
    pthread_mutex_lock(&scratches_lock);
    scratch **first = &scratches[gpu_index(device)];
    scratch **link = first;
    int others = 0;
    for (; *link && (*link)->last_stream != stream; link = &(*link)->next) others++;
    if (!*link && others >= MOST_SCRATCHES_KEPT_APART) link = first;
    scratch *taken = *link;
    if (taken) *link = taken->next;
    pthread_mutex_unlock(&scratches_lock);
    return taken;
}

static void return_scratch(const gpu *device, scratch *self, gpu_stream stream) {
    self->last_stream = stream;
    self->next = NULL;
    pthread_mutex_lock(&scratches_lock);
    scratch **link = &scratches[gpu_index(device)];
    while (*link) link = &(*link)->next;
    *link = self;
    pthread_mutex_unlock(&scratches_lock);
}

static ddp_status run_with_scratch(gpu *device, scratch *own, gpu_pass pass,
                                   const gpu_segment *segments, size_t count, gpu_stream stream,
                                   ddp_device_statistics *on_host) {
    pass.workspace = own->workspace;
    if (!pass.statistics) pass.statistics = own->pinned;
    /* Also for an equal handle, which may be a new stream's, or each thread's own. */
    ddp_status status = gpu_stream_wait(device, stream, own->last_use);
    if (status != DDP_OK) return status;
    status = gpu_transform(device, &pass, segments, count, stream);
    if (status == DDP_OK && on_host && pass.statistics != own->pinned)
        status = gpu_copy(device, own->pinned, pass.statistics, sizeof *own->pinned, stream);
    /* Also after a failure, which may have left some kernels in the stream. */
    ddp_status recorded = gpu_event_record(device, own->last_use, stream);
    if (status == DDP_OK) status = recorded;
    if (status != DDP_OK || !on_host) return status;
    status = gpu_event_synchronize(device, own->last_use);
    if (status == DDP_OK) *on_host = *own->pinned;
    return status;
}

static ddp_status run(gpu *device, gpu_pass pass, const gpu_segment *segments, size_t count,
                      gpu_stream stream, ddp_device_statistics *on_host) {
    if (!pass.statistics && !on_host) return gpu_transform(device, &pass, segments, count, stream);
    scratch *own = take_scratch(device, stream);
    ddp_status status = own ? DDP_OK : create_scratch(device, &own);
    if (status != DDP_OK) return status;
    status = run_with_scratch(device, own, pass, segments, count, stream, on_host);
    return_scratch(device, own, stream);
    return status;
}

ddp_status tensors_transform_on_device(gpu *device, gpu_pass pass, const ddp_tensor *in,
                                       const ddp_tensor *out, size_t count, gpu_stream stream,
                                       ddp_statistics *statistics) {
    gpu_segment *segments = malloc((count + 1) * sizeof *segments);
    if (!segments) return status_fail_errno(ENOMEM, "Cannot prepare a pass over tensors");
    for (size_t i = 0; i < count; i++)
        segments[i] =
            (gpu_segment){in[i].data, out[i].data, in[i].count, in[i].dtype, out[i].dtype};
    ddp_device_statistics found = {0};
    ddp_status status = run(device, pass, segments, count, stream, statistics ? &found : NULL);
    free(segments);
    if (status != DDP_OK || !statistics) return status;
    *statistics = statistics_from(
        &(reduce_stats){found.sum_of_squares, found.max_abs, found.not_finite != 0});
    if (statistics->not_finite) statistics_blame(statistics, found.tensor, out[found.tensor].name);
    return DDP_OK;
}
