#include "step.h"

#include <math.h>

/* These four structs are as _average.py writes and reads them. */

typedef struct {
    double has_terms; /* without them a device is not waited for before the step */
    double reports;   /* nor after it, without this */
    double is_summed; /* the gradients are already multiplied by their weights */
    double clip_kind, clip_limit;
} settings;

typedef struct {
    double growth_factor, backoff_factor, min_scale, max_scale;
    double growth_interval, hysteresis, is_static;
} scaler_settings;

/* The operand after the leaves. */
typedef struct {
    float weight, scale;
    int32_t good_steps, overflows;
} terms;

/* The result after the leaves. */
typedef struct {
    float norm, total_weight, scale;
    int32_t good_steps, overflows, is_finite;
} report;

/* Buckets fill from the last leaf, and each is on its way while the next is copied. */
static ddp_status fill(call *self, gradient_set *set) {
    for (size_t i = 0; i < set->count; i++) {
        set->in_xla[i] = set->in_buckets[i];
        set->in_xla[i].data = call_operand(self, i);
    }
    ddp_status status = DDP_OK;
    for (size_t end = set->count; status == DDP_OK && end > 0;) {
        size_t first = end - 1;
        while (first > 0 && set->bucket_of[first - 1] == set->bucket_of[first]) first--;
        status = lib.ddp_tensors_copy(set->in_xla + first, set->in_buckets + first, end - first, 1,
                                      NULL, &self->options);
        while (status == DDP_OK && end > first)
            status = lib.ddp_buckets_ready(set->buckets, (int32_t)--end);
    }
    return status;
}

static ddp_status reduce(call *self, gradient_set *set, const terms *given, bool is_summed,
                         ddp_step_result *result) {
    ddp_status status = DDP_OK;
    if (self->options.device_type == DDP_DEVICE_CUDA)
        status = lib.ddp_buckets_set_stream(set->buckets, self->options.stream);
    if (status == DDP_OK) {
        status = lib.ddp_buckets_begin(set->buckets, given->weight, is_summed ? 1 : given->weight,
                                       given->scale);
    }
    if (status != DDP_OK) return call_refuse(self, status);
    status = call_abort(self, fill(self, set));
    /* Even after a failure: it returns only when the library has let go of the buckets. */
    ddp_status finished = lib.ddp_buckets_finish(set->buckets, NULL);
    if (status == DDP_OK) status = finished;
    if (status == DDP_OK) status = lib.ddp_buckets_peek(set->buckets, result);
    /* The step has used up a request to stop, which Communicator.should_stop() is to report. */
    ddp_comm *comm = self->team->comm;
    if (status == DDP_OK && result->should_stop && result->stop_rank == lib.ddp_comm_rank(comm))
        lib.ddp_comm_request_stop(comm);
    return status;
}

/* JAX keeps the scaler's state in arrays, so the library's scaler lives for one update. */
static ddp_status update_scale(call *self, const scaler_settings *rules, const terms *given,
                               const ddp_statistics *statistics, report *found) {
    ddp_scaler_state state = {.struct_size = sizeof state,
                              .growth_factor = rules->growth_factor,
                              .backoff_factor = rules->backoff_factor,
                              .min_scale = rules->min_scale,
                              .max_scale = rules->max_scale,
                              .growth_interval = (int64_t)rules->growth_interval,
                              .good_steps = given->good_steps,
                              .overflows = given->overflows,
                              .hysteresis = (int32_t)rules->hysteresis,
                              .is_static = rules->is_static != 0};
    ddp_scaler *scaler = NULL;
    ddp_status status = lib.ddp_scaler_create(given->scale, &state, &scaler);
    if (status == DDP_OK) status = lib.ddp_scaler_update(scaler, statistics);
    if (status == DDP_OK) status = lib.ddp_scaler_get_state(scaler, &state);
    status = call_keep(self, status);
    found->scale = (float)lib.ddp_scaler_scale(scaler);
    found->good_steps = (int32_t)state.good_steps;
    found->overflows = state.overflows < INT32_MAX ? (int32_t)state.overflows : INT32_MAX;
    lib.ddp_scaler_destroy(scaler);
    return status;
}

static ddp_status write_report(call *self, const gradient_set *set, const terms *given,
                               double total_weight, bool *applies) {
    ddp_statistics statistics = {.struct_size = sizeof statistics};
    ddp_status status = lib.ddp_buckets_statistics(set->buckets, &statistics);
    if (status != DDP_OK) return status;
    report found = {.norm = (float)sqrt(statistics.sum_of_squares),
                    .total_weight = (float)total_weight,
                    .is_finite = !statistics.not_finite};
    const scaler_settings *rules = call_struct(self, "scaler", XLA_FLOAT64, sizeof *rules);
    if (applies) *applies = found.total_weight > 0 && (found.is_finite || !rules);
    if (rules) status = update_scale(self, rules, given, &statistics, &found);
    return status == DDP_OK ? call_write(self, set->count, &found, sizeof found) : status;
}

ddp_status step_reduce(call *self, gradient_set *set, bool *applies) {
    const settings *asked = call_struct(self, "settings", XLA_FLOAT64, sizeof *asked);
    if (!asked) return call_refuse(self, call_fail_malformed(self));
    terms given = {.weight = 1, .scale = 1};
    ddp_step_result result = {.struct_size = sizeof result};
    ddp_status status = DDP_OK;
    if (asked->has_terms != 0)
        status = call_refuse(self, call_read(self, set->count, &given, sizeof given));
    if (status == DDP_OK) status = reduce(self, set, &given, asked->is_summed != 0, &result);
    if (status == DDP_OK && asked->reports != 0)
        status = write_report(self, set, &given, result.total_weight, applies);
    if (status == DDP_OK && asked->clip_kind != 0)
        status =
            lib.ddp_buckets_clip(set->buckets, (ddp_clip)asked->clip_kind, asked->clip_limit, NULL);
    return status;
}
