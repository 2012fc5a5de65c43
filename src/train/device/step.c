/* The start and the end of a step on a device. */
#include <float.h>

#include "comm/comm.h"
#include "train/device/set.h"
#include "train/device_scaler.h"

static ddp_status copy_loss_scale(device_set *self, const ddp_scaler *scaler) {
    const float *scale = NULL;
    self->loss_scale = 0;
    ddp_status status = scaler_share_scale(scaler, self->stream, &scale);
    if (status != DDP_OK) return status;
    return gpu_copy(self->gpu, &self->figures->loss_scale, scale, sizeof *scale, self->stream);
}

ddp_status device_step_store_loss_scale(device_set *self, double number, gpu_stream stream) {
    float scale = (float)number;
    if (scale == self->loss_scale) return DDP_OK;
    uint32_t bits = 0;
    memcpy(&bits, &scale, sizeof bits);
    ddp_status status = gpu_store(self->gpu, &self->figures->loss_scale, bits, stream);
    if (status == DDP_OK) self->loss_scale = scale;
    return status;
}

ddp_status device_step_begin(ddp_buckets *set, step_terms *terms, const ddp_scaler *scaler,
                             const char *function) {
    device_set *self = set->device;
    if (scaler && scaler_device(scaler) != self->gpu) {
        return status_fail(DDP_ERROR_ARGUMENT,
                           "%s: the scaler is on GPU %d, but the set is on GPU %d. Use one GPU.",
                           function, gpu_index(scaler_device(scaler)), gpu_index(self->gpu));
    }
    if (terms->loss_scale < FLT_MIN || terms->loss_scale > FLT_MAX) {
        return status_fail(DDP_ERROR_ARGUMENT,
                           "%s: loss_scale is %g. On a GPU it must be a normal float32 value.",
                           function, terms->loss_scale);
    }
    ddp_status status = gpu_enter(self->gpu);
    if (status != DDP_OK) return status;
    uint64_t number = set->step.number + 1;
    status = gpu_check_stream(self->gpu, self->stream, function);
    if (status == DDP_OK) {
        status = scaler ? copy_loss_scale(self, scaler)
                        : device_step_store_loss_scale(self, terms->loss_scale, self->stream);
    }
    if (scaler) terms->loss_scale = 0;
    if (status == DDP_OK) {
        status = samples_exchange(set, self->gpu, self->on_host->samples, number, self->stream,
                                  &terms->sample);
    }
    gpu_leave(self->gpu);
    set->step.sampled_step = number - SAMPLE_DELAY;
    self->weighed = self->launched = 0;
    for (int32_t i = 0; i < set->bucket_count; i++) self->buckets[i].is_partial = false;
    return status;
}

static ddp_status close_the_rest(void *subject) {
    ddp_buckets *set = subject;
    device_set *self = set->device;
    ddp_status status = DDP_OK;
    for (int32_t i = 0; status == DDP_OK && i < set->bucket_count; i++) {
        if (set->buckets[i].missing == 0) continue;
        self->buckets[i].is_partial = true;
        status = gpu_event_record(self->gpu, self->buckets[i].closed, self->stream);
    }
    return status;
}

/* What is left of the step is launched before anything that the caller launches after finish. A
 * user's reduction takes the turn for itself. */
void device_step_prepare_end(ddp_buckets *set, const char *function) {
    device_set *self = set->device;
    device_set_run(set, close_the_rest, set, function);
    if (!self->attachment->nccl || set->options.reduce || set->comm->size == 1) return;
    context_lock(set->comm->context);
    self->is_ending = true;
    context_unlock(set->comm->context);
    launch_take_turn(&(launcher){self->attachment, function, .is_interruptible = true}, set);
}

void device_step_end_turn(ddp_buckets *set) {
    set->device->is_ending = false;
    launch_end_turn(set->device->gpu, set);
}

static ddp_status keep_residuals(const ddp_buckets *set, gpu_stream stream) {
    const device_set *self = set->device;
    const residuals *both = &set->residuals;
    const gpu_segment all = {both->next, both->kept, (size_t)(both->next - both->kept) / 2,
                             DDP_BFLOAT16, DDP_BFLOAT16};
    const gpu_pass if_finite = {
        .op = TRANSFORM_SCALE, .operand = 1, .guard = &self->figures->current};
    return gpu_transform(self->gpu, &if_finite, &all, 1, stream);
}

static ddp_status complete_result(ddp_buckets *set, gpu_stream stream) {
    device_set *self = set->device;
    ddp_status status = gpu_combine_statistics(
        self->gpu, self->figures->by_bucket, (size_t)set->bucket_count,
        (const uint32_t *)&self->attachment->board->is_spoiled, &self->figures->current, stream);
    if (status == DDP_OK && self->residuals && set->step.result.total_weight > 0)
        status = keep_residuals(set, stream);
    self->is_clipped = false;
    return status;
}

/* The flight keeps the communicator's stream and noticeboard until the last kernel is through. */
static ddp_status conclude_entered(void *subject) {
    ddp_buckets *set = subject;
    device_set *self = set->device;
    gpu_stream stream = self->attachment->stream;
    flight *last = NULL;
    ddp_status status = device_buckets_launch(set); /* before the launch order changes */
    if (status != DDP_OK) return status;
    arithmetic_conclude(&set->step.share_summary);
    /* With no bucket there has been no event, and the last step's figures may be in use. */
    if (set->bucket_count == 0) stream = self->stream;
    if (set->step.cancelled_by < 0) status = complete_result(set, stream);
    self->tally_at_end = launch_tally(self->gpu);
    if (status == DDP_OK) status = gpu_event_record(self->gpu, self->finished, stream);
    if (status == DDP_OK) status = gpu_stream_wait(self->gpu, self->stream, self->finished);
    if (status == DDP_OK)
        status = device_set_start_flight(set, &set->step.share_summary.submitted.call, &last);
    if (status == DDP_OK) device_set_send_off(last, stream);
    return status;
}

static void conclude(ddp_work *share_summary) {
    device_set_run(share_summary->owner, conclude_entered, share_summary->owner, "a step");
}

static void end_summary(ddp_work *share_summary, ddp_status status) {
    (void)status; /* a failure has poisoned the communicator, which fails the step */
    device_step_end_turn(share_summary->owner);
    step_end_part_locked(share_summary->owner);
}

void device_step_follow_summary(ddp_work *share_summary) {
    share_summary->on_success = conclude;
    share_summary->on_end_locked = end_summary;
}
