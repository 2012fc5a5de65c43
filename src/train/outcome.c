/* The second phase of a step: its statistics, and clipping by them. All ranks hold the same result,
 * so they do the same without an exchange. */
#include <math.h>

#include "train/device/set.h"
#include "train/update.h"

/* For a step that was not traced, or whose sum alone overflowed. */
static int32_t find_first_not_finite(const ddp_buckets *set) {
    for (int32_t i = 0; i < set->tensor_count; i++) {
        const ddp_tensor reduced = tensor_view(set, &set->tensors[i], false);
        if (!tensor_is_finite(set->kernels, &reduced)) return i;
    }
    return -1;
}

ddp_status outcome_result(ddp_buckets *set, bool waits, const char *function,
                          ddp_step_result *result) {
    ddp_status status = step_get_result(set, function, result);
    if (status != DDP_OK || !set->device) return status;
    if (waits) return device_outcome_read_result(set, function, result);
    result->sum_of_squares = result->max_abs = NAN;
    result->not_finite = -1;
    return DDP_OK;
}

ddp_status outcome_statistics(ddp_buckets *set, const char *function, ddp_statistics *statistics) {
    ddp_step_result result;
    ddp_status status = step_get_result(set, function, &result);
    if (status != DDP_OK) return status;
    if (set->device) return device_outcome_read_statistics(set, function, statistics);
    ddp_statistics *own = &set->step.statistics;
    if (own->not_finite && own->tensor < 0 && !set->strategy->holds_parameters)
        own->tensor = find_first_not_finite(set);
    if (own->tensor >= 0) statistics_blame(own, own->tensor, set->tensors[own->tensor].name);
    *statistics = *own;
    return DDP_OK;
}

static void clip_tensor(const ddp_buckets *set, const gradient *tensor, tensor_pass pass,
                        reduce_stats *total) {
    const ddp_tensor result = tensor_view(set, tensor, true);
    double scale = step_remaining_scale(set, tensor->dtype);
    if (pass.op == TRANSFORM_CLAMP) pass.operand *= scale;
    reduce_stats found = {0};
    tensor_transform(set->kernels, pass, &result, &result, &found);
    stats_add_unscaled(total, &found, scale);
}

ddp_status outcome_clip(ddp_buckets *set, ddp_clip kind, double limit,
                        const ddp_statistics *given) {
    if (set->device) return device_outcome_clip(set, kind, limit, given);
    ddp_statistics own;
    tensor_pass pass;
    ddp_status status = outcome_statistics(set, "ddp_buckets_clip", &own);
    if (status == DDP_OK && set->strategy->holds_parameters)
        status = step_require(set, NEEDS_UNSPENT_RESULT, "ddp_buckets_clip");
    if (status == DDP_OK && !given && kind == DDP_CLIP_NORM_2 && isnan(own.sum_of_squares)) {
        return status_fail(DDP_ERROR_STATE,
                           "ddp_buckets_clip: no rank has the whole gradient, so its norm is not "
                           "known after clipping by value. Clip by the norm first.");
    }
    if (status != DDP_OK || own.not_finite ||
        !tensors_plan_clip(kind, limit, given ? given : &own, &pass))
        return status;
    if (set->strategy->holds_parameters) {
        update_defer_clipping(set, pass);
        return DDP_OK;
    }
    reduce_stats total = {0};
    float_mode callers = float_mode_set_default();
    for (int32_t i = 0; i < set->tensor_count; i++)
        clip_tensor(set, &set->tensors[i], pass, &total);
    set->step.statistics = statistics_from(&total);
    float_mode_restore(callers);
    return DDP_OK;
}
