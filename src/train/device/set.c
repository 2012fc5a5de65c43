/* The memory and the stream of a set on a device. */
#include "train/device/set.h"

#include <errno.h>
#include <stdlib.h>

#include "comm/comm.h"
#include "train/strategy.h"

ddp_status device_set_create(ddp_buckets *set) {
    set->device = calloc(1, sizeof *set->device);
    if (!set->device) return status_fail_errno(ENOMEM, "Cannot create a bucket set");
    return gpu_open(set->options.device_index, "ddp_buckets_create", &set->device->gpu);
}

void device_set_run(ddp_buckets *set, ddp_status (*run)(void *subject), void *subject,
                    const char *function) {
    ddp_status status = gpu_enter(set->device->gpu);
    if (status == DDP_OK) {
        status = run(subject);
        gpu_leave(set->device->gpu);
    }
    if (status != DDP_OK) comm_fail_locally(set->comm, status, function);
}

static void end_flight_locked(void *owner, ddp_status status, bool is_idle) {
    (void)status, (void)is_idle; /* the set's memory is freed only after a wait for the device */
    step_end_flight_locked(owner);
}

ddp_status device_set_start_flight(ddp_buckets *set, const collective *purpose, flight **started) {
    const launcher driver = {.device = set->device->attachment, .function = "a step"};
    context_lock(set->comm->context);
    ddp_status status = flight_start_locked(&driver, purpose, -1, started);
    if (status == DDP_OK) {
        set->step.flights++;
        (*started)->is_awaited = true;
        (*started)->on_landed_locked = end_flight_locked;
        (*started)->owner = set;
    }
    context_unlock(set->comm->context);
    return status;
}

void device_set_send_off(flight *started, gpu_stream stream) {
    context *shared = started->device->comm->context;
    flight_seal(started, stream);
    context_lock(shared);
    flight_let_go_locked(started);
    context_unlock(shared);
}

ddp_status device_set_check_memory(const ddp_buckets *set, const void *data, size_t bytes,
                                   const char *function, const char *argument) {
    gpu *device = set->device->gpu;
    ddp_status status = gpu_enter(device);
    if (status != DDP_OK) return status;
    status = gpu_check_memory(device, data, bytes, function, argument);
    gpu_leave(device);
    return status;
}

ddp_status device_set_use_stream(ddp_buckets *set, gpu_stream stream, const char *function) {
    device_set *self = set->device;
    if (stream == self->stream) return DDP_OK;
    context_lock(set->comm->context);
    step_state state = set->step.state;
    ddp_status status = comm_check_locked(set->comm, function);
    context_unlock(set->comm->context);
    if (status == DDP_OK && state == STEP_ENDING) {
        status =
            status_fail(DDP_ERROR_STATE,
                        "%s: the last step has not completed. Wait for its work first.", function);
    }
    if (status == DDP_OK) status = gpu_enter(self->gpu);
    if (status != DDP_OK) return status;
    status = gpu_check_stream(self->gpu, stream, function);
    if (status == DDP_OK && set->is_committed) {
        /* The reductions wait for the old stream's gradients, and the new stream for its results.
         */
        status = gpu_event_record(self->gpu, self->switched, self->stream);
        gpu_stream follower = state == STEP_OPEN ? self->attachment->stream : stream;
        if (status == DDP_OK) status = gpu_stream_wait(self->gpu, follower, self->switched);
    }
    if (status == DDP_OK) self->stream = stream;
    gpu_leave(self->gpu);
    return status;
}

static void list_registered(ddp_buckets *set) {
    device_set *self = set->device;
    size_t count = 0;
    for (int32_t b = 0; b < set->bucket_count; b++) {
        self->buckets[b].first_registered = count;
        for (int32_t i = set->buckets[b].first_tensor; i >= 0; i = set->tensors[i].next_in_bucket) {
            const gradient *tensor = &set->tensors[i];
            if (!tensor->registered) continue;
            self->packs[count] = self->unpacks[count] =
                segment_in_place(tensor_data(set, tensor), tensor->count, tensor->dtype);
            self->packs[count].in = self->unpacks[count].out = tensor->registered;
            count++;
        }
        self->buckets[b].registered_count = count - self->buckets[b].first_registered;
    }
}

static ddp_status allocate_zeroed(device_set *self, size_t bytes, void **data) {
    ddp_status status = gpu_allocate(self->gpu, bytes, data);
    return status == DDP_OK ? gpu_zero(self->gpu, *data, bytes, self->attachment->copies) : status;
}

static ddp_status allocate_buckets(ddp_buckets *set, size_t bytes) {
    device_set *self = set->device;
    bool compresses = set->options.compression && set->comm->size > 1;
    size_t all = size_max(compresses ? bytes + bytes / 2 : bytes, CACHE_LINE);
    ddp_status status = nccl_memory_allocate(self->attachment->nccl, self->gpu, all, &self->memory);
    if (status != DDP_OK) return status;
    set->data = self->memory.data;
    if (compresses) self->wire = set->data + bytes;
    status = gpu_zero(self->gpu, set->data, all, self->attachment->copies);
    if (status == DDP_OK && compresses && set->options.error_feedback && bytes > 0) {
        status = allocate_zeroed(self, bytes, (void **)&self->residuals);
        if (status != DDP_OK) return status;
        set->residuals = (residuals){.kept = self->residuals, .next = self->residuals + bytes / 2};
    }
    size_t largest = 0;
    for (int32_t i = 0; i < set->bucket_count; i++)
        largest = size_max(largest, set->buckets[i].bytes);
    if (status == DDP_OK && !self->attachment->nccl && set->comm->size > 1 && largest > 0)
        status = gpu_allocate_pinned(self->gpu, largest, (void **)&self->mirror);
    return status;
}

static ddp_status allocate_entered(ddp_buckets *set, size_t bytes) {
    device_set *self = set->device;
    size_t buckets = (size_t)set->bucket_count;
    ddp_status status = gpu_load_kernels(self->gpu, "ddp_buckets_commit");
    if (status == DDP_OK) status = allocate_buckets(set, bytes);
    if (status == DDP_OK && set->strategy->holds_parameters)
        status = allocate_zeroed(self, size_max(bytes, CACHE_LINE), (void **)&set->parameters);
    if (status == DDP_OK) {
        status =
            allocate_zeroed(self, sizeof(device_figures) + buckets * sizeof(ddp_device_statistics),
                            (void **)&self->figures);
    }
    if (status == DDP_OK)
        status = gpu_allocate_pinned(self->gpu, sizeof *self->on_host, (void **)&self->on_host);
    if (status == DDP_OK) memset(self->on_host, 0, sizeof *self->on_host);
    if (status == DDP_OK) status = gpu_workspace_create(self->gpu, &self->workspace);
    if (status == DDP_OK) status = gpu_event_create(self->gpu, &self->switched);
    if (status == DDP_OK) status = gpu_event_create(self->gpu, &self->finished);
    for (size_t i = 0; status == DDP_OK && i < buckets; i++)
        status = gpu_event_create(self->gpu, &self->buckets[i].closed);
    return status == DDP_OK ? gpu_stream_synchronize(self->gpu, self->attachment->copies) : status;
}

ddp_status device_set_allocate(ddp_buckets *set, size_t bytes) {
    device_set *self = set->device;
    size_t tensors = (size_t)set->tensor_count + 1;
    self->attachment = set->comm->device;
    self->tally_at_end = launch_tally(self->gpu);
    self->buckets = calloc((size_t)set->bucket_count + 1, sizeof *self->buckets);
    self->packs = calloc(3 * tensors, sizeof *self->packs);
    if (!self->buckets || !self->packs) return status_fail_errno(ENOMEM, "Cannot plan the buckets");
    self->unpacks = self->packs + tensors;
    self->scratch = self->unpacks + tensors;
    ddp_status status = gpu_enter(self->gpu);
    if (status != DDP_OK) return status;
    status = allocate_entered(set, bytes);
    gpu_leave(self->gpu);
    if (status == DDP_OK) list_registered(set);
    return status;
}

void device_set_free_storage(ddp_buckets *set) {
    device_set *self = set->device;
    gpu *device = self->gpu;
    if (self->memory.data && gpu_enter(device) == DDP_OK) {
        nccl_memory_free(self->attachment->nccl, device, &self->memory);
        gpu_free(device, self->residuals);
        gpu_free(device, set->parameters);
        gpu_free(device, self->figures);
        gpu_free_pinned(device, self->mirror);
        gpu_free_pinned(device, self->on_host);
        if (self->workspace) gpu_workspace_destroy(device, self->workspace);
        gpu_event_destroy(device, self->switched);
        gpu_event_destroy(device, self->finished);
        for (int32_t i = 0; i < set->bucket_count; i++)
            gpu_event_destroy(device, self->buckets[i].closed);
        gpu_leave(device);
    }
    free(self->buckets);
    free(self->packs);
    set->parameters = NULL;
    *self = (device_set){.gpu = device, .stream = self->stream};
}
