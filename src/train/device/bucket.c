/* One bucket's way on a device: weigh, sum over the ranks, finish. All three are in the
 * communicator's stream, and are put there by the thread that drives the set's queue. */
#include "comm/comm.h"
#include "comm/queue.h"
#include "train/device/set.h"

static const char function[] = "a step";

static gpu_stream stream_of(const bucket *whole) { return whole->set->device->attachment->stream; }

static gpu_segment content_of(const bucket *whole) {
    return segment_in_place(whole->set->data + whole->offset, bucket_count_of(whole), whole->dtype);
}

static bool is_compressed(const bucket *whole) {
    return whole->set->device->wire && whole->dtype == DDP_FLOAT32;
}

/* What the ranks sum. */
static gpu_segment term_of(const bucket *whole) {
    const ddp_buckets *set = whole->set;
    if (!is_compressed(whole)) return content_of(whole);
    return segment_in_place(set->device->wire + whole->offset / 2, bucket_count_of(whole),
                            set->options.compression);
}

static signature sum_of(gpu_segment term) {
    return (signature){.kind = COLLECTIVE_ALLREDUCE,
                       .dtype = (uint8_t)term.in_dtype,
                       .op = DDP_SUM,
                       .count = term.count};
}

static double share_of(const ddp_buckets *set) {
    return set->step.half_multipliers[set->comm->rank];
}

/* Equal shares wait for the pass after the sum, which saves one. Float16 could overflow then. */
static bool is_weighed_late(const bucket *whole) {
    const ddp_buckets *set = whole->set;
    if (whole->dtype == DDP_FLOAT16 || is_compressed(whole) || set->options.reduce) return false;
    for (int rank = 0; rank < set->comm->size; rank++) {
        if (set->step.half_multipliers[rank] != share_of(set)) return false;
    }
    return true;
}

/* Has a pass multiply by this rank's share, and take the loss scale out of all but float16. */
static void add_weighing(const bucket *whole, gpu_pass *pass) {
    const device_set *self = whole->set->device;
    pass->operand = share_of(whole->set);
    if (whole->dtype != DDP_FLOAT16 && self->loss_scale != 1)
        pass->divisor = &self->figures->loss_scale;
    pass->op = pass->operand == 1 && !pass->divisor ? TRANSFORM_MEASURE : TRANSFORM_SCALE;
}

static ddp_status collect_gradients(const bucket *whole) {
    const ddp_buckets *set = whole->set;
    device_set *self = set->device;
    const device_bucket *own = device_bucket_of(whole);
    gpu_stream stream = stream_of(whole);
    ddp_status status = gpu_stream_wait(self->gpu, stream, own->closed);
    /* A rank of weight 0 may have been given another scale than those that count. */
    if (status == DDP_OK && set->step.terms.weight == 0 && set->step.is_scale_shared)
        status = device_step_store_loss_scale(self, set->step.loss_scale, stream);
    if (status != DDP_OK) return status;
    if (share_of(set) == 0) return gpu_zero(self->gpu, content_of(whole).out, whole->bytes, stream);
    if (own->registered_count > 0)
        status =
            gpu_move(self->gpu, self->packs + own->first_registered, own->registered_count, stream);
    for (int32_t i = own->is_partial ? whole->first_tensor : -1; i >= 0 && status == DDP_OK;
         i = set->tensors[i].next_in_bucket) {
        const gradient *tensor = &set->tensors[i];
        if (!set->step.votes[i] && tensor->count > 0)
            status = gpu_zero(self->gpu, tensor_data(set, tensor), tensor_bytes(tensor), stream);
    }
    return status;
}

static ddp_status compress(const bucket *whole) {
    const ddp_buckets *set = whole->set;
    bool has_feedback = set->residuals.kept && set->step.result.total_weight > 0;
    const gpu_compression task = {
        .in = content_of(whole).in,
        .wire = term_of(whole).out,
        .count = bucket_count_of(whole),
        .dtype = set->options.compression,
        .factor = share_of(set),
        .scale = &set->device->figures->loss_scale,
        .residual = has_feedback ? set->residuals.kept + whole->offset / 2 : NULL,
        .next_residual = has_feedback ? set->residuals.next + whole->offset / 2 : NULL};
    return gpu_compress(set->device->gpu, &task, stream_of(whole));
}

/* Turns the bucket into this rank's term of the sum. */
static ddp_status weigh(const bucket *whole) {
    ddp_status status = collect_gradients(whole);
    if (status != DDP_OK || is_weighed_late(whole)) return status;
    if (is_compressed(whole)) return compress(whole);
    gpu_pass pass = {0};
    add_weighing(whole, &pass);
    if (pass.op == TRANSFORM_MEASURE || pass.operand == 0) return DDP_OK;
    const gpu_segment content = content_of(whole);
    return gpu_transform(whole->set->device->gpu, &pass, &content, 1, stream_of(whole));
}

/* Turns the sum into the result, and takes its statistics in the same pass. */
static ddp_status finish(const bucket *whole) {
    const device_set *self = whole->set->device;
    const device_bucket *own = device_bucket_of(whole);
    gpu_segment sum = term_of(whole);
    gpu_pass pass = device_bucket_measure(whole);
    if (is_compressed(whole)) {
        pass.op = TRANSFORM_SCALE;
        if (sum.in_dtype == DDP_FLOAT16) pass.divisor = &self->figures->loss_scale;
        sum.out = content_of(whole).out;
        sum.out_dtype = DDP_FLOAT32;
    } else if (is_weighed_late(whole)) {
        add_weighing(whole, &pass);
    }
    ddp_status status = gpu_transform(self->gpu, &pass, &sum, 1, stream_of(whole));
    if (status != DDP_OK || own->registered_count == 0) return status;
    return gpu_move(self->gpu, self->unpacks + own->first_registered, own->registered_count,
                    stream_of(whole));
}

static void run_hook_locked(void *owner, ddp_status status, bool is_idle) {
    (void)is_idle; /* the set's memory is freed only after a wait for the whole device */
    bucket *reduced = owner;
    ddp_buckets *set = reduced->set;
    step_end_bucket_locked(reduced, status == DDP_OK);
    step_end_flight_locked(set);
}

/* The flight from a bucket's sum to its result. The step waits for it only if there is a hook. */
static ddp_status start_flight(bucket *whole, flight **started) {
    ddp_buckets *set = whole->set;
    ddp_status status = device_set_start_flight(set, &whole->reduction.submitted.call, started);
    if (status != DDP_OK || !set->options.on_bucket) return status;
    context_lock(set->comm->context);
    set->step.unfinished_parts++;
    (*started)->on_landed_locked = run_hook_locked;
    (*started)->owner = whole;
    context_unlock(set->comm->context);
    return DDP_OK;
}

/* `sum` puts the sum of the ranks' terms in the stream, and may be NULL if it is there. */
static ddp_status sum_and_finish(bucket *whole, ddp_status (*sum)(bucket *whole, flight *carrier)) {
    flight *carrier = NULL;
    ddp_status status = start_flight(whole, &carrier);
    if (status != DDP_OK) return status;
    if (sum) status = sum(whole, carrier);
    if (status == DDP_OK) status = finish(whole);
    /* Before the flight can land, so that no hook sees half a result. */
    if (status != DDP_OK) comm_fail_locally(whole->set->comm, status, function);
    device_set_send_off(carrier, stream_of(whole));
    return status;
}

/* ---- Through NCCL ----
 *
 * Buckets fill at times that depend on the data, and yet all ranks must launch them between the
 * same two of their other operations. So once all have a bucket, each takes the device's turn, and
 * they compare what they have launched since the last step. If that differs, the bucket waits for
 * the next one, or for finish. */

static ddp_status sum_by_nccl(bucket *whole, flight *carrier) {
    const gpu_segment term = term_of(whole);
    collective call;
    collective_init(&call, sum_of(term), term.in, term.out);
    const launcher driver = {.device = carrier->device, .function = function};
    return launch_calls(&driver, carrier, &(nccl_call){.call = &call}, 1, stream_of(whole));
}

ddp_status device_buckets_launch(ddp_buckets *set) {
    device_set *self = set->device;
    ddp_status status = DDP_OK;
    while (status == DDP_OK && self->launched < self->weighed)
        status =
            sum_and_finish(&set->buckets[set->step.launch_order[self->launched++]], sum_by_nccl);
    return status;
}

static device_bucket *owner_of_agreement(ddp_work *agreement) {
    return LIST_OWNER(agreement, device_bucket, agreement);
}

static bucket *bucket_of_agreement(ddp_work *agreement) {
    ddp_buckets *set = agreement->owner;
    return &set->buckets[owner_of_agreement(agreement) - set->device->buckets];
}

/* The ranks take the maximum of a number and of its complement, which shows whether all are equal.
 */
static void offer_tally(ddp_work *agreement) {
    ddp_buckets *set = agreement->owner;
    device_set *self = set->device;
    int64_t *tallies = owner_of_agreement(agreement)->tallies;
    bool has_turn = launch_try_turn(self->gpu, set);
    tallies[0] = has_turn ? (int64_t)(launch_tally(self->gpu) - self->tally_at_end) : INT64_MAX;
    tallies[1] = has_turn ? ~tallies[0] : INT64_MAX;
}

static ddp_status launch_entered(void *subject) { return device_buckets_launch(subject); }

static void launch_if_agreed(ddp_work *agreement) {
    const int64_t *tallies = owner_of_agreement(agreement)->tallies;
    if (tallies[0] == ~tallies[1])
        device_set_run(agreement->owner, launch_entered, agreement->owner, function);
}

static void end_agreement(ddp_work *agreement, ddp_status status) {
    (void)status; /* a failure has poisoned the communicator, which fails the step */
    ddp_buckets *set = agreement->owner;
    if (!set->device->is_ending) launch_end_turn(set->device->gpu, set);
    step_end_part_locked(set);
}

/* ---- Staged through the host ---- */

static size_t bytes_of(gpu_segment term) { return term.count * dtype_size(term.in_dtype); }

static void release_sum_locked(void *owner, ddp_status status, bool is_idle) {
    (void)status, (void)is_idle; /* after a failure the sum does not run */
    bucket *copied = owner;
    device_bucket_of(copied)->agreement.is_held = false;
    step_end_flight_locked(copied->set);
}

static ddp_status copy_to_host(bucket *whole) {
    ddp_buckets *set = whole->set;
    const gpu_segment term = term_of(whole);
    flight *carrier = NULL;
    ddp_status status = DDP_OK;
    if (term.count > 0)
        status = gpu_copy(set->device->gpu, set->device->mirror, term.in, bytes_of(term),
                          stream_of(whole));
    if (status == DDP_OK)
        status = device_set_start_flight(set, &whole->reduction.submitted.call, &carrier);
    if (status != DDP_OK) return status;
    context_lock(set->comm->context);
    device_bucket_of(whole)->agreement.is_held = true;
    carrier->on_landed_locked = release_sum_locked;
    carrier->owner = whole;
    context_unlock(set->comm->context);
    device_set_send_off(carrier, stream_of(whole));
    return DDP_OK;
}

static ddp_status copy_from_host(bucket *whole, flight *carrier) {
    const gpu_segment term = term_of(whole);
    if (term.count == 0) return DDP_OK;
    return gpu_copy(carrier->device->gpu, term.out, whole->set->device->mirror, bytes_of(term),
                    stream_of(whole));
}

static void withdraw_with_gate(ddp_work *sum) {
    sum->submitted.call.is_withdrawn =
        bucket_of_agreement(sum)->reduction.submitted.call.is_withdrawn;
}

static ddp_status return_entered(void *subject) { return sum_and_finish(subject, copy_from_host); }

static void return_to_device(ddp_work *sum) {
    if (!sum->submitted.call.is_withdrawn)
        device_set_run(sum->owner, return_entered, bucket_of_agreement(sum), function);
}

/* ---- From the gate on ---- */

static ddp_status pass_gate_entered(void *subject) {
    bucket *whole = subject;
    ddp_buckets *set = whole->set;
    ddp_status status = weigh(whole);
    if (status != DDP_OK) return status;
    if (set->comm->size == 1) return sum_and_finish(whole, NULL);
    if (!set->device->attachment->nccl) return copy_to_host(whole);
    set->device->weighed++;
    return DDP_OK;
}

static void pass_gate(ddp_work *gate) {
    if (!gate->submitted.call.is_withdrawn)
        device_set_run(gate->owner, pass_gate_entered, LIST_OWNER(gate, bucket, reduction),
                       function);
}

void device_bucket_follow_gate_locked(bucket *next, const char *what) {
    ddp_buckets *set = next->set;
    device_bucket *own = device_bucket_of(next);
    next->reduction.on_success = pass_gate;
    if (set->comm->size == 1) return;
    if (set->device->attachment->nccl) {
        const signature most = {
            .kind = COLLECTIVE_ALLREDUCE, .dtype = DDP_INT64, .op = DDP_MAX, .count = 2};
        step_prepare_locked(set, &own->agreement, what, most, own->tallies, own->tallies);
        own->agreement.on_start = offer_tally;
        own->agreement.on_success = launch_if_agreed;
        own->agreement.on_end_locked = end_agreement;
    } else {
        char *mirror = set->device->mirror;
        step_prepare_locked(set, &own->agreement, what, sum_of(term_of(next)), mirror, mirror);
        own->agreement.on_start = withdraw_with_gate;
        own->agreement.on_success = return_to_device;
    }
    queue_submit_locked(&set->queue, &own->agreement);
}

static ddp_status close_entered(void *subject) {
    const bucket *filled = subject;
    const device_set *self = filled->set->device;
    return gpu_event_record(self->gpu, device_bucket_of(filled)->closed, self->stream);
}

void device_bucket_close(bucket *filled, const char *caller) {
    device_set_run(filled->set, close_entered, filled, caller);
}

ddp_status device_bucket_substitute(bucket *whole) {
    ddp_buckets *set = whole->set;
    ddp_region region = bucket_region(whole);
    region.stream = stream_of(whole);
    ddp_status status = gpu_enter(set->device->gpu);
    if (status != DDP_OK) return status;
    status = weigh(whole);
    if (status == DDP_OK) {
        status_set_message("%s", "");
        status = set->options.reduce(set->options.reduce_user, &region);
    }
    if (status == DDP_OK) status = sum_and_finish(whole, NULL);
    gpu_leave(set->device->gpu);
    return status;
}
