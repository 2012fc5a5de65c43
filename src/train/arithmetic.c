/* What a step computes from the ranks' exchanges. Every rank does the same sums in the same order
 * and floating-point mode, and so gets the same bits. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "comm/queue.h"
#include "comm/stop.h"
#include "train/drift.h"
#include "train/strategy.h"

static void fail_for_loss_scale(ddp_buckets *set, const ddp_work *work, int odd, int usual) {
    context *shared = set->comm->context;
    const step_terms *terms = set->step.all_terms;
    failure cause;
    context_lock(shared);
    failure_begin(&cause, DDP_ERROR_MISMATCH, odd, &work->submitted.call, set->queue.completed + 1);
    failure_append_rank(&cause, &set->comm->team, odd);
    failure_append(&cause, " has loss scale %.9g, but ", terms[odd].loss_scale);
    failure_append_rank(&cause, &set->comm->team, usual);
    failure_append(&cause, " has %.9g. All ranks must scale their loss alike.",
                   terms[usual].loss_scale);
    queue_fail_all_locked(set->comm, &cause);
    context_unlock(shared);
}

/* Kept finite as a float, or the zeros that pad a bucket would turn into NaN for good. */
static double bounded(double multiplier) { return multiplier < FLT_MAX ? multiplier : FLT_MAX; }

/* Float16 needs the loss scale on the wire as it did in the backward pass. A step of no weight is
 * all zeros, so it takes no residual. */
static compression plan_compression(const ddp_buckets *set, double total_weight) {
    double scale = set->options.compression == DDP_FLOAT16 ? set->step.loss_scale : 1;
    return (compression){.dtype = set->options.compression,
                         .scale = bounded(scale),
                         .reciprocal = bounded(1 / scale),
                         .residual = total_weight > 0 ? set->residuals.kept : NULL,
                         .next_residual = set->residuals.next,
                         .origin = set->data};
}

void arithmetic_weigh(ddp_work *share_terms) {
    ddp_buckets *set = share_terms->owner;
    step *self = &set->step;
    const step_terms *terms = self->all_terms;
    drift_compare_samples(set, share_terms);
    float_mode callers = float_mode_set_default();
    double total = 0;
    int first = -1;
    for (int rank = 0; rank < set->comm->size; rank++) {
        if (terms[rank].weight == 0) continue;
        total += terms[rank].weight;
        if (terms[rank].loss_scale == 0) continue;
        if (first < 0) first = rank;
        if (terms[rank].loss_scale != terms[first].loss_scale) {
            fail_for_loss_scale(set, share_terms, rank, first);
        }
    }
    self->is_scale_shared = first >= 0;
    self->loss_scale = first < 0 ? 1 : terms[first].loss_scale;
    for (int rank = 0; rank < set->comm->size; rank++) {
        double share = terms[rank].weight == 0 ? 0 : terms[rank].multiplier / total;
        self->half_multipliers[rank] = bounded(share);
        self->multipliers[rank] = bounded(share / self->loss_scale);
    }
    self->compression = plan_compression(set, total);
    self->result = (ddp_step_result){.struct_size = sizeof self->result,
                                     .step = self->number,
                                     .total_weight = total,
                                     .unused = self->unused,
                                     .stop_rank = -1};
    float_mode_restore(callers);
}

/* By index and not by launch order, so that the order changes no bit. */
void arithmetic_summarise(ddp_work *share_votes) {
    ddp_buckets *set = share_votes->owner;
    reduce_stats total = {0};
    float_mode callers = float_mode_set_default();
    for (int32_t i = 0; i < set->bucket_count; i++) {
        double scale = step_remaining_scale(set, set->buckets[i].dtype);
        stats_add_unscaled(&total, &set->buckets[i].fused.stats, scale);
    }
    bool searches = total.not_finite && set->strategy->find_not_finite;
    set->step.summary = (step_summary){.sum_of_squares = total.sum_of_squares,
                                       .max_abs = total.max_abs,
                                       .not_finite = total.not_finite,
                                       .has_cancelled = set->step.has_cancelled,
                                       .requests_stop = stop_take_request(set->comm),
                                       .first_not_finite = set->step.first_not_finite,
                                       .first_not_finite_result =
                                           searches ? set->strategy->find_not_finite(set) : -1};
    float_mode_restore(callers);
}

/* Launches buckets in the order in which the slowest rank filled them: a counting sort. */
static void learn_launch_order(ddp_buckets *set) {
    step *self = &set->step;
    const int32_t *places = self->votes + set->tensor_count;
    int32_t count = set->bucket_count;
    int32_t *starts = self->sort_scratch;
    for (int32_t i = 0; i < count; i++) {
        if (places[i] < 0 || places[i] > count) return; /* another rank's numbers */
    }
    memset(starts, 0, ((size_t)count + 2) * sizeof *starts);
    for (int32_t i = 0; i < count; i++) starts[places[i] + 1]++;
    for (int32_t place = 0; place < count; place++) starts[place + 1] += starts[place];
    for (int32_t i = 0; i < count; i++) self->launch_order[starts[places[i]]++] = i;
}

/* The first tensor that was not finite on any rank, and the first such rank. */
static void find_origin(const ddp_buckets *set, ddp_statistics *statistics) {
    for (int rank = 0; rank < set->comm->size; rank++) {
        int32_t index = set->step.all_summaries[rank].first_not_finite;
        if (index < 0 || index >= set->tensor_count) continue;
        if (statistics->tensor >= 0 && index >= statistics->tensor) continue;
        statistics->tensor = index;
        statistics->rank = rank;
    }
    for (int rank = 0; statistics->rank < 0 && rank < set->comm->size; rank++) {
        int32_t index = set->step.all_summaries[rank].first_not_finite_result;
        if (index < 0 || index >= set->tensor_count) continue;
        if (statistics->tensor < 0 || index < statistics->tensor) statistics->tensor = index;
    }
}

void arithmetic_conclude(ddp_work *share_summary) {
    ddp_buckets *set = share_summary->owner;
    step *self = &set->step;
    ddp_step_result *result = &self->result;
    float_mode callers = float_mode_set_default();
    self->cancelled_by = -1;
    for (int rank = 0; rank < set->comm->size; rank++) {
        const step_summary *theirs = &self->all_summaries[rank];
        result->sum_of_squares += theirs->sum_of_squares;
        if (theirs->max_abs > result->max_abs) result->max_abs = theirs->max_abs;
        if (theirs->not_finite) result->not_finite = 1;
        if (theirs->requests_stop && !result->should_stop) {
            result->should_stop = 1;
            result->stop_rank = rank;
        }
        if (theirs->has_cancelled && self->cancelled_by < 0) self->cancelled_by = rank;
    }
    if (result->not_finite) result->sum_of_squares = result->max_abs = INFINITY;
    self->statistics = statistics_from(
        &(reduce_stats){result->sum_of_squares, result->max_abs, result->not_finite});
    if (result->not_finite) find_origin(set, &self->statistics);
    for (int32_t i = 0; i < set->tensor_count; i++) {
        if (!self->votes[i]) self->unused[result->unused_count++] = i;
    }
    if (self->cancelled_by < 0 && result->total_weight > 0) learn_launch_order(set);
    float_mode_restore(callers);
}
