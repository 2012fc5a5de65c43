/* The caller's side of a step: begin, ready, finish or cancel, and its completion once every part
 * that step_launch.c has started has ended. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "comm/comm.h"
#include "comm/progress.h"
#include "comm/stop.h"
#include "comm/work.h"
#include "train/device/set.h"
#include "train/drift.h"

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
        step_launch_next_locked(set);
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
        if (status == DDP_OK) step_launch_rest_locked(set, cancels, *handle);
        progress_hand_over_locked(shared);
    } else if (status == DDP_OK) {
        ddp_work outcome;
        work_init(&outcome, set->comm);
        step_launch_rest_locked(set, cancels, &outcome);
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
