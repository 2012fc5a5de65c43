/* One step of a bucket set. On the set's own channel the ranks share their terms, reduce the
 * buckets in the launch order, and share what they used and found. Only the end of the step also
 * takes a place in the communicator's order, where a rank that calls something else is noticed at
 * once. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/dtype.h"
#include "base/text.h"
#include "comm/callbacks.h"
#include "comm/comm.h"
#include "comm/progress.h"
#include "comm/queue.h"
#include "comm/stop.h"
#include "comm/work.h"
#include "train/device/set.h"
#include "train/drift.h"
#include "train/strategy.h"

ddp_status step_allocate(ddp_buckets *set) {
    step *self = &set->step;
    size_t ranks = (size_t)set->comm->size;
    size_t tensors = (size_t)set->tensor_count + 1;
    size_t buckets = (size_t)set->bucket_count + 1;
    self->votes = calloc(tensors + buckets, sizeof *self->votes);
    self->unused = calloc(tensors, sizeof *self->unused);
    self->launch_order = calloc(buckets, sizeof *self->launch_order);
    self->sort_scratch = calloc(buckets + 1, sizeof *self->sort_scratch);
    self->all_terms = calloc(ranks, sizeof *self->all_terms);
    self->multipliers = calloc(ranks, sizeof *self->multipliers);
    self->half_multipliers = calloc(ranks, sizeof *self->half_multipliers);
    self->all_summaries = calloc(ranks, sizeof *self->all_summaries);
    if (!self->votes || !self->unused || !self->launch_order || !self->sort_scratch ||
        !self->all_terms || !self->multipliers || !self->half_multipliers || !self->all_summaries) {
        return status_fail_errno(ENOMEM, "Cannot allocate the state of a step");
    }
    for (int32_t i = 0; i < set->bucket_count; i++) self->launch_order[i] = i;
    return DDP_OK;
}

void step_free(step *self) {
    free(self->votes);
    free(self->unused);
    free(self->launch_order);
    free(self->sort_scratch);
    free(self->all_terms);
    free(self->multipliers);
    free(self->half_multipliers);
    free(self->all_summaries);
    memset(self, 0, sizeof *self);
}

static void complete_step(ddp_buckets *set) {
    step *self = &set->step;
    bool has_failed = set->comm->failure.status != DDP_OK;
    if (has_failed && self->flights > 0) return;
    ddp_work *outcome = self->outcome;
    self->outcome = NULL;
    self->state = STEP_ENDED;
    self->has_result = !has_failed && self->cancelled_by < 0;
    if (self->has_result && self->result.total_weight > 0 && !set->device &&
        !set->update.is_spent) {
        self->is_traced = self->result.not_finite;
        if (!self->result.not_finite) residuals_keep_next(&set->residuals);
    }
    if (!self->has_result && self->summary.requests_stop) stop_request(set->comm);
    self->summary.requests_stop = false;
    if (has_failed) {
        work_complete_locked(outcome, set->comm->failure.status, set->comm->failure.message);
    } else if (self->has_result || self->has_cancelled) {
        work_complete_locked(outcome, DDP_OK, "");
    } else {
        /* The handle may outlive the set, so it carries its own message. */
        collective_set_purpose(&outcome->submitted.call,
                               "Rank %" PRId32 " cancelled step %" PRIu64 ". Skip the update and "
                               "go on with the next step.",
                               self->cancelled_by, self->number);
        work_complete_locked(outcome, DDP_CANCELLED, outcome->submitted.call.label);
    }
}

void step_end_part_locked(ddp_buckets *set) {
    if (--set->step.unfinished_parts == 0) complete_step(set);
}

void step_end_flight_locked(ddp_buckets *set) {
    step *self = &set->step;
    self->flights--;
    if (self->outcome && self->unfinished_parts == 0) complete_step(set);
    doorbell_ring(set->comm->context->bell); /* for a thread that drains the set */
}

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
    set->options.on_bucket(set->options.on_bucket_user, (int32_t)(reduced - set->buckets));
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

/* Tells every rank whether all will run the device's or the user's reduction, or one has cancelled.
 */
static void launch_gate(bucket *next, const char *what) {
    ddp_buckets *set = next->set;
    const signature any = {
        .kind = COLLECTIVE_ALLREDUCE, .dtype = DDP_INT32, .op = DDP_MAX, .count = 1};
    step_prepare_locked(set, &next->reduction, what, any, &next->gate, &next->gate);
    next->fused = (fused_pass){0};
    next->reduction.submitted.call.is_withdrawn = set->step.has_cancelled;
    if (set->options.reduce) next->reduction.on_end_locked = substitute_release_locked;
    queue_submit_locked(&set->queue, &next->reduction);
    if (!set->options.reduce) device_bucket_follow_gate_locked(next, what);
}

static void launch_next(ddp_buckets *set) {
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
    next->fused = (fused_pass){.multipliers = next->dtype == DDP_FLOAT16 ? self->half_multipliers
                                                                         : self->multipliers};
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

static const char *find_unmet(const ddp_buckets *set, step_need need) {
    const step *self = &set->step;
    if (!set->is_committed) return "the set is not committed. Call ddp_buckets_commit first.";
    if (self->state == STEP_ENDING)
        return "the last step or update has not completed. Wait for its work first.";
    if (need == NEEDS_OPEN_STEP)
        return self->state == STEP_OPEN ? NULL : "no step is open. Call ddp_buckets_begin first.";
    if (self->state == STEP_OPEN)
        return "a step is open. Call ddp_buckets_finish or ddp_buckets_cancel first.";
    if (need == NEEDS_NO_STEP) return NULL;
    if (!self->has_result)
        return "there is no gradient. It needs a ddp_buckets_finish that completed with DDP_OK.";
    if (set->update.is_spent)
        return "this step's gradient has been applied. Run another step first.";
    return NULL;
}

static ddp_status require_locked(const ddp_buckets *set, step_need need, const char *function) {
    ddp_status status = comm_check_locked(set->comm, function);
    const char *problem = status == DDP_OK ? find_unmet(set, need) : NULL;
    return problem ? status_fail(DDP_ERROR_STATE, "%s: %s", function, problem) : status;
}

ddp_status step_require(const ddp_buckets *set, step_need need, const char *function) {
    context_lock(set->comm->context);
    ddp_status status = require_locked(set, need, function);
    context_unlock(set->comm->context);
    return status;
}

static void open_step(ddp_buckets *set, step_terms terms) {
    step *self = &set->step;
    self->state = STEP_OPEN;
    self->number++;
    self->terms = terms;
    self->has_cancelled = self->has_result = false;
    self->launched = self->filled = 0;
    set->substitute.released = set->substitute.done = 0;
    self->first_not_finite = -1;
    self->unfinished_parts = 1;
    set->update.treatment = UNTREATED;
    set->update.clipping_hash = HASH_START;
    set->update.is_spent = false;
    memset(self->votes, 0, (size_t)set->tensor_count * sizeof *self->votes);
    for (int32_t i = 0; i < set->bucket_count; i++) {
        set->buckets[i].missing = set->buckets[i].tensor_count + (set->device != NULL);
        self->votes[set->tensor_count + i] = set->bucket_count;
    }
}

ddp_status step_begin(ddp_buckets *set, step_terms terms, const ddp_scaler *scaler,
                      const char *function) {
    context *shared = set->comm->context;
    ddp_status status = step_require(set, NEEDS_NO_STEP, function);
    if (status != DDP_OK) return status;
    if (set->device) {
        status = device_step_begin(set, &terms, scaler, function);
        if (status != DDP_OK) return status;
    } else {
        set->step.sampled_step = set->step.number + 1;
        terms.sample = drift_sample(set, set->step.sampled_step);
    }
    context_lock(shared);
    open_step(set, terms);
    context_unlock(shared);
    return DDP_OK;
}

static void count_down(bucket *filling) {
    ddp_buckets *set = filling->set;
    step *self = &set->step;
    if (--filling->missing > 0) return;
    self->votes[set->tensor_count + bucket_index(filling)] = self->filled++;
    int32_t before = self->launched;
    while (self->launched < set->bucket_count &&
           set->buckets[self->launch_order[self->launched]].missing == 0) {
        launch_next(set);
    }
    if (self->launched > before) progress_hand_over_locked(set->comm->context);
}

/* The last tensor is followed by an event, for which this lets go of the lock. */
static ddp_status count_down_on_device(bucket *filling, const char *function) {
    ddp_comm *comm = filling->set->comm;
    if (--filling->missing > 1) return DDP_OK;
    context_unlock(comm->context);
    device_bucket_close(filling, function);
    context_lock(comm->context);
    ddp_status status = comm_check_locked(comm, function);
    if (status == DDP_OK) count_down(filling);
    return status;
}

static ddp_status refuse_second_ready(const ddp_buckets *set, int32_t index) {
    char name[128];
    text_copy_printable(name, sizeof name, set->tensors[index].name);
    return status_fail(DDP_ERROR_STATE,
                       "ddp_buckets_ready: tensor %" PRId32 " (\"%s\") is already ready in step "
                       "%" PRIu64 ". Add up all parts of a gradient first, then mark it once.",
                       index, name, set->step.number);
}

ddp_status step_ready(ddp_buckets *set, int32_t index) {
    static const char function[] = "ddp_buckets_ready";
    context *shared = set->comm->context;
    const gradient *tensor = &set->tensors[index];
    context_lock(shared);
    ddp_status status = require_locked(set, NEEDS_OPEN_STEP, function);
    if (status == DDP_OK && set->step.votes[index]) status = refuse_second_ready(set, index);
    if (status == DDP_OK) set->step.votes[index] = 1;
    bool looks = set->step.is_traced && set->step.terms.weight > 0;
    if (status == DDP_OK && set->device) {
        status = count_down_on_device(&set->buckets[tensor->bucket], function);
    } else if (status == DDP_OK && (tensor->registered || looks)) {
        context_unlock(shared);
        if (tensor->registered)
            memcpy(tensor_data(set, tensor), tensor->registered, tensor_bytes(tensor));
        const ddp_tensor own = tensor_view(set, tensor, false);
        bool is_culprit = looks && !tensor_is_finite(set->kernels, &own);
        context_lock(shared);
        int32_t *first = &set->step.first_not_finite;
        if (is_culprit && (*first < 0 || index < *first)) *first = index;
        status = comm_check_locked(set->comm, function);
    }
    if (status == DDP_OK && !set->device) count_down(&set->buckets[tensor->bucket]);
    context_unlock(shared);
    return status;
}

/* Their buckets have not launched, so no other thread or rank touches them. */
static void zero_missing(ddp_buckets *set) {
    for (int32_t i = 0; i < set->tensor_count; i++) {
        const gradient *tensor = &set->tensors[i];
        if (!set->step.votes[i]) memset(tensor_data(set, tensor), 0, tensor_bytes(tensor));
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

static void launch_rest(ddp_buckets *set, bool cancels, ddp_work *outcome) {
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
    while (self->launched < set->bucket_count) launch_next(set);

    bool is_substituted = set->options.reduce || set->strategy->has_servers;
    if (!is_substituted || set->substitute.done == set->bucket_count) launch_summary(set);
    step_end_part_locked(set);
}

static bool has_no_work_pending(const void *subject) {
    const step *self = subject;
    return self->unfinished_parts == (self->state == STEP_OPEN ? 1 : 0) && self->flights == 0;
}

/* Between steps, or on a poisoned communicator: waits until nothing uses the set any more. */
static void drain(ddp_buckets *set) {
    const wait_goal goal = {.is_met_locked = has_no_work_pending,
                            .subject = &set->step,
                            .seconds = -1,
                            .awaits_callbacks = true};
    if (set->step.flights > 0) flights_wait_for_locked(set->comm->device, goal);
    progress_wait_locked(set->comm->context, &goal);
}

ddp_status step_end(ddp_buckets *set, bool cancels, const char *function, ddp_work **handle) {
    context *shared = set->comm->context;
    context_lock(shared);
    ddp_status status = require_locked(set, NEEDS_OPEN_STEP, function);
    bool is_ending = status == DDP_OK;
    if (is_ending && (set->device || (!cancels && set->step.terms.weight > 0))) {
        context_unlock(shared);
        if (set->device) {
            device_step_prepare_end(set, function);
        } else {
            zero_missing(set);
        }
        context_lock(shared);
        status = comm_check_locked(set->comm, function);
    }
    if (status == DDP_OK && handle) {
        status = work_create_locked(set->comm, handle);
        if (status == DDP_OK) launch_rest(set, cancels, *handle);
        progress_hand_over_locked(shared);
    } else if (status == DDP_OK) {
        ddp_work outcome;
        work_init(&outcome, set->comm);
        launch_rest(set, cancels, &outcome);
        status = work_block_locked(&outcome, function);
        context_unlock(shared);
        return status;
    }
    if (status != DDP_OK && is_ending && set->device) device_step_end_turn(set);
    /* The caller takes a failed finish for the end of the step, and its gradients for its own. */
    if (status != DDP_OK && set->comm->failure.status != DDP_OK) drain(set);
    context_unlock(shared);
    if (status != DDP_OK) buckets_refuse(set);
    return status;
}

void step_abandon_locked(ddp_buckets *set) {
    if (set->step.state == STEP_OPEN || set->step.state == STEP_ENDING) {
        comm_fail_here_locked(set->comm, DDP_ERROR_ABORTED,
                              "destroyed bucket set %" PRIu64 " in step %" PRIu64
                              ". Finish or cancel the step, and wait for it, first.",
                              set->id, set->step.number);
    }
    drain(set);
}

ddp_status step_get_result(ddp_buckets *set, const char *function, ddp_step_result *result) {
    context_lock(set->comm->context);
    bool has_result = set->step.has_result;
    if (has_result) *result = set->step.result;
    context_unlock(set->comm->context);
    if (has_result) return DDP_OK;
    return status_fail(DDP_ERROR_STATE,
                       "%s: there is a result only between a ddp_buckets_finish "
                       "that completed with DDP_OK and the next ddp_buckets_begin.",
                       function);
}
