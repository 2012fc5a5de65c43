/* The operations of a step. On the set's own channel the ranks share their terms, reduce the
 * buckets in the launch order, and share what they used and found. Only the end of the step also
 * takes a place in the communicator's order, where a rank that calls something else is noticed at
 * once. */
#include <inttypes.h>
#include <string.h>

#include "base/text.h"
#include "comm/callbacks.h"
#include "comm/comm.h"
#include "comm/progress.h"
#include "comm/queue.h"
#include "comm/work.h"
#include "train/device/set.h"
#include "train/strategy.h"

static void end_operation(ddp_work *work, ddp_status status) {
    (void)status; /* a failure has poisoned the communicator, which fails the step */
    step_end_part_locked(work->owner);
}

void step_prepare_locked(ddp_buckets *set, ddp_work *work, const char *what, signature agreed,
                         const void *in, void *out) {
    work_init(work, set->comm);
    work->owner = set;
    work->on_end_locked = end_operation;
    collective_init(&work->submitted.call, agreed, in, out);
    collective_set_purpose(&work->submitted.call, "%s of step %" PRIu64 " in bucket set %" PRIu64,
                           what, set->step.number, set->id);
    set->step.unfinished_parts++;
}

void step_copy_back_registered(const bucket *reduced) {
    const ddp_buckets *set = reduced->set;
    for (int32_t i = reduced->first_tensor; i >= 0; i = set->tensors[i].next_in_bucket) {
        const gradient *tensor = &set->tensors[i];
        if (!tensor->registered) continue;
        memcpy(tensor->registered, tensor_data(set, tensor), tensor_bytes(tensor));
    }
}

static void copy_back_registered(ddp_work *reduction) {
    if (!reduction->submitted.call.is_withdrawn)
        step_copy_back_registered(bucket_of_reduction(reduction));
}

static void run_hook(void *owner) {
    const bucket *reduced = owner;
    ddp_buckets *set = reduced->set;
    context *shared = set->comm->context;
    set->options.on_bucket(set->options.on_bucket_user, bucket_index(reduced));
    context_lock(shared);
    step_end_part_locked(set);
    doorbell_ring(shared->bell); /* for a thread that drains the set */
    context_unlock(shared);
}

void step_end_bucket_locked(bucket *reduced, bool has_result) {
    ddp_buckets *set = reduced->set;
    if (!has_result || !set->options.on_bucket) {
        step_end_part_locked(set);
        return;
    }
    reduced->hook = (callback){.run = run_hook, .owner = reduced};
    callbacks_post_locked(set->comm, &reduced->hook);
}

static void end_reduction(ddp_work *reduction, ddp_status status) {
    step_end_bucket_locked(bucket_of_reduction(reduction),
                           status == DDP_OK && !reduction->submitted.call.is_withdrawn);
}

/* The terms go just ahead of the first bucket, so that begin need not wake a thread. */
static void launch_terms(ddp_buckets *set) {
    step *self = &set->step;
    if (buckets_are_asynchronous(set)) { /* as if all other ranks had weight 0 */
        self->all_terms[set->comm->rank] = self->terms;
        self->share_terms.owner = set;
        arithmetic_weigh(&self->share_terms);
        return;
    }
    step_prepare_locked(set, &self->share_terms, "start", gather_of(sizeof self->terms),
                        &self->terms, self->all_terms);
    self->share_terms.on_success = arithmetic_weigh;
    queue_submit_locked(&set->queue, &self->share_terms);
}

void step_prepare_gate_locked(bucket *next, ddp_work *gate, const char *what) {
    const signature any = {
        .kind = COLLECTIVE_ALLREDUCE, .dtype = DDP_INT32, .op = DDP_MAX, .count = 1};
    step_prepare_locked(next->set, gate, what, any, &next->gate, &next->gate);
    gate->submitted.call.is_withdrawn = next->set->step.has_cancelled;
}

/* Ahead of the device's or the user's reduction. */
static void launch_gate(bucket *next, const char *what) {
    ddp_buckets *set = next->set;
    step_prepare_gate_locked(next, &next->reduction, what);
    next->fused = (fused_pass){0};
    if (set->options.reduce) next->reduction.on_end_locked = substitute_release_locked;
    queue_submit_locked(&set->queue, &next->reduction);
    if (!set->options.reduce) device_bucket_follow_gate_locked(next, what);
}

void step_launch_next_locked(ddp_buckets *set) {
    step *self = &set->step;
    if (self->launched == 0) launch_terms(set);
    int32_t index = self->launch_order[self->launched++];
    bucket *next = &set->buckets[index];
    char *data = set->data + next->offset;
    char what[48] = "";
    text_append(what, sizeof what, "reduction of bucket %" PRId32, index);
    if (set->options.reduce || set->device) {
        launch_gate(next, what);
        return;
    }
    signature sum = {.kind = COLLECTIVE_ALLREDUCE,
                     .dtype = (uint8_t)next->dtype,
                     .op = DDP_SUM,
                     .count = bucket_count_of(next)};
    step_prepare_locked(set, &next->reduction, what, sum, data, data);
    next->fused = (fused_pass){.multipliers = step_multipliers(set, next->dtype)};
    if (set->options.compression && next->dtype == DDP_FLOAT32)
        next->fused.compression = &self->compression;
    next->reduction.submitted.call.fused = &next->fused;
    next->reduction.submitted.call.is_withdrawn = self->has_cancelled;
    next->reduction.on_success = copy_back_registered;
    next->reduction.on_end_locked = end_reduction;
    if (set->strategy->launch_locked) {
        set->strategy->launch_locked(next);
    } else {
        queue_submit_locked(&set->queue, &next->reduction);
    }
}

/* Once every bucket is in the queue, or through the user's reduction. */
static void launch_summary(ddp_buckets *set) {
    step *self = &set->step;
    size_t votes = (size_t)set->tensor_count + (size_t)set->bucket_count;
    if (self->terms.weight == 0) memset(self->votes, 0, votes * sizeof *self->votes);
    if (buckets_are_asynchronous(set)) {
        set->strategy->conclude_alone_locked(set);
        return;
    }
    signature maximum = {
        .kind = COLLECTIVE_ALLREDUCE, .dtype = DDP_INT32, .op = DDP_MAX, .count = votes};
    step_prepare_locked(set, &self->share_votes, "end", maximum, self->votes, self->votes);
    self->share_votes.on_success = arithmetic_summarise;
    queue_submit_locked(&set->queue, &self->share_votes);

    step_prepare_locked(set, &self->share_summary, "end", gather_of(sizeof self->summary),
                        &self->summary, self->all_summaries);
    self->share_summary.on_success = arithmetic_conclude;
    if (set->device) device_step_follow_summary(&self->share_summary);
    queue_submit_locked(&set->queue, &self->share_summary);
}

void step_end_substitution_locked(bucket *reduced, bool has_result) {
    ddp_buckets *set = reduced->set;
    ddp_comm *comm = set->comm;
    if (comm->is_destroyed)
        comm_fail_here_locked(comm, DDP_ERROR_ABORTED, "left in the middle of a step.");
    bool is_sound = comm->failure.status == DDP_OK;
    if (++set->substitute.done == set->bucket_count && set->step.state == STEP_ENDING && is_sound)
        launch_summary(set);
    step_end_bucket_locked(reduced, has_result && is_sound);
    progress_hand_over_locked(comm->context);
    doorbell_ring(comm->context->bell); /* for a thread that drains the set */
}

void step_launch_rest_locked(ddp_buckets *set, bool cancels, ddp_work *outcome) {
    step *self = &set->step;
    self->state = STEP_ENDING;
    self->has_cancelled = cancels;
    self->outcome = outcome;
    outcome->awaits_callbacks = set->options.on_bucket != NULL;

    if (!buckets_are_asynchronous(set)) {
        step_prepare_locked(set, &self->keep_order, "end", (signature){.kind = COLLECTIVE_BARRIER},
                            NULL, NULL);
        queue_submit_locked(&set->comm->order, &self->keep_order);
    }

    if (set->bucket_count == 0) launch_terms(set);
    while (self->launched < set->bucket_count) step_launch_next_locked(set);

    bool is_substituted = set->options.reduce || set->strategy->has_servers;
    if (!is_substituted || set->substitute.done == set->bucket_count) launch_summary(set);
    step_end_part_locked(set);
}
