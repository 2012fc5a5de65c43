/* The second phase of a step on a device, in the set's stream. */
#include "comm/comm.h"
#include "train/device/set.h"

static ddp_status check_comm_now(ddp_buckets *set, const char *function) {
    context_lock(set->comm->context);
    const failure *cause = &set->comm->failure;
    ddp_status status = cause->status == DDP_OK ? DDP_OK : comm_check_locked(set->comm, function);
    context_unlock(set->comm->context);
    return status;
}

/* The watch aborts a reduction that holds this up, and the failure is reported here. */
static ddp_status fetch(ddp_buckets *set, const ddp_device_statistics *from, const char *function,
                        ddp_statistics *statistics) {
    device_set *self = set->device;
    const ddp_device_statistics *found = &self->on_host->read;
    ddp_status status = gpu_enter(self->gpu);
    if (status != DDP_OK) return status;
    status = gpu_copy(self->gpu, &self->on_host->read, from, sizeof *from, self->stream);
    if (status == DDP_OK) status = gpu_stream_synchronize(self->gpu, self->stream);
    gpu_leave(self->gpu);
    if (status == DDP_OK) status = check_comm_now(set, function);
    if (status != DDP_OK) return status;
    *statistics = statistics_from(
        &(reduce_stats){found->sum_of_squares, found->max_abs, found->not_finite != 0});
    statistics->tensor = statistics->not_finite ? found->tensor : -1;
    return DDP_OK;
}

ddp_status device_outcome_read_result(ddp_buckets *set, const char *function,
                                      ddp_step_result *result) {
    const device_figures *figures = set->device->figures;
    ddp_statistics found;
    ddp_status status = fetch(set, set->device->is_clipped ? &figures->result : &figures->current,
                              function, &found);
    if (status != DDP_OK) return status;
    result->sum_of_squares = found.sum_of_squares;
    result->max_abs = found.max_abs;
    result->not_finite = (int32_t)found.not_finite;
    return DDP_OK;
}

static ddp_status search_not_finite(ddp_buckets *set) {
    device_set *self = set->device;
    for (int32_t i = 0; i < set->tensor_count; i++) {
        const gradient *tensor = &set->tensors[i];
        self->scratch[i] = segment_in_place(tensor_data(set, tensor), tensor->count, tensor->dtype);
    }
    const gpu_pass pass = {.op = TRANSFORM_MEASURE,
                           .operand = 1,
                           .statistics = &self->figures->search,
                           .workspace = self->workspace};
    ddp_status status = gpu_enter(self->gpu);
    if (status != DDP_OK) return status;
    status =
        gpu_transform(self->gpu, &pass, self->scratch, (size_t)set->tensor_count, self->stream);
    gpu_leave(self->gpu);
    return status;
}

ddp_status device_outcome_read_statistics(ddp_buckets *set, const char *function,
                                          ddp_statistics *statistics) {
    const device_figures *figures = set->device->figures;
    ddp_status status = fetch(set, &figures->current, function, statistics);
    if (status != DDP_OK || !statistics->not_finite) return status;
    ddp_statistics searched;
    status = search_not_finite(set);
    if (status == DDP_OK) status = fetch(set, &figures->search, function, &searched);
    if (status == DDP_OK && searched.tensor >= 0 && searched.tensor < set->tensor_count)
        statistics_blame(statistics, searched.tensor, set->tensors[searched.tensor].name);
    return status;
}

/* Registered tensors are clipped where their owner sees them. */
static size_t list_results(const bucket *whole, gpu_segment *segments) {
    const ddp_buckets *set = whole->set;
    if (device_bucket_of(whole)->registered_count == 0) {
        *segments =
            segment_in_place(set->data + whole->offset, bucket_count_of(whole), whole->dtype);
        return 1;
    }
    size_t count = 0;
    for (int32_t i = whole->first_tensor; i >= 0; i = set->tensors[i].next_in_bucket) {
        const ddp_tensor result = tensor_view(set, &set->tensors[i], true);
        segments[count++] = segment_in_place(result.data, result.count, result.dtype);
    }
    return count;
}

/* With a `planned` pass, the host has decided to clip; otherwise each kernel decides alike. */
static ddp_status clip_entered(ddp_buckets *set, ddp_clip kind, double limit,
                               const tensor_pass *planned) {
    device_set *self = set->device;
    device_figures *figures = self->figures;
    ddp_status status = DDP_OK;
    if (!self->is_clipped) {
        status = gpu_copy(self->gpu, &figures->result, &figures->current, sizeof figures->result,
                          self->stream);
    }
    self->is_clipped = true;
    for (int32_t i = 0; status == DDP_OK && i < set->bucket_count; i++) {
        const bucket *whole = &set->buckets[i];
        gpu_pass pass = device_bucket_measure(whole);
        pass.guard = &figures->current;
        pass.clip = planned ? 0 : kind;
        pass.operand = planned ? planned->operand : limit;
        if (planned) pass.op = planned->op;
        if (kind == DDP_CLIP_VALUE && whole->dtype == DDP_FLOAT16)
            pass.multiplier = &figures->loss_scale;
        size_t count = list_results(whole, self->scratch);
        status = gpu_transform(self->gpu, &pass, self->scratch, count, self->stream);
    }
    if (status != DDP_OK) return status;
    /* A result that a failure has spoiled stays so. */
    return gpu_combine_statistics(self->gpu, figures->by_bucket, (size_t)set->bucket_count,
                                  (const uint32_t *)(const void *)&figures->result.not_finite,
                                  &figures->current, self->stream);
}

ddp_status device_outcome_clip(ddp_buckets *set, ddp_clip kind, double limit,
                               const ddp_statistics *given) {
    ddp_step_result result;
    tensor_pass planned;
    ddp_status status = step_get_result(set, "ddp_buckets_clip", &result);
    if (status != DDP_OK || (given && !tensors_plan_clip(kind, limit, given, &planned)))
        return status;
    status = gpu_enter(set->device->gpu);
    if (status != DDP_OK) return status;
    status = clip_entered(set, kind, limit, given ? &planned : NULL);
    gpu_leave(set->device->gpu);
    return status;
}
