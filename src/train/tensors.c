#include "train/tensors.h"

#include "base/settings.h"
#include "kernels/rules.h"

ddp_status tensors_select_kernels(const kernel_set **kernels) {
    settings found;
    ddp_status status = settings_read(&found);
    return status == DDP_OK ? kernels_select(found.kernels, kernels) : status;
}

void tensor_transform(const kernel_set *kernels, tensor_pass pass, const ddp_tensor *in,
                      const ddp_tensor *out, reduce_stats *stats) {
    kernels_transform(kernels, &(transform_task){.op = pass.op,
                                                 .in_dtype = in->dtype,
                                                 .out_dtype = out->dtype,
                                                 .count = in->count,
                                                 .in = in->data,
                                                 .out = out->data,
                                                 .operand = pass.operand,
                                                 .stats = stats});
}

bool tensor_is_finite(const kernel_set *kernels, const ddp_tensor *tensor) {
    reduce_stats found = {0};
    tensor_transform(kernels, (tensor_pass){TRANSFORM_MEASURE, 1}, tensor, tensor, &found);
    return !found.not_finite;
}

ddp_statistics tensors_transform(const kernel_set *kernels, tensor_pass pass, const ddp_tensor *in,
                                 const ddp_tensor *out, size_t count) {
    reduce_stats found = {0};
    size_t first_not_finite = 0;
    for (size_t i = 0; i < count; i++) {
        if (!found.not_finite) first_not_finite = i;
        tensor_transform(kernels, pass, &in[i], &out[i], &found);
    }
    ddp_statistics statistics = statistics_from(&found);
    if (found.not_finite)
        statistics_blame(&statistics, (int32_t)first_not_finite, out[first_not_finite].name);
    return statistics;
}

/* Not inlined, so that its arithmetic stays between the changes of floating-point mode. */
__attribute__((noinline)) static bool plan(ddp_clip kind, const ddp_statistics *statistics,
                                           double *limit) {
    return rule_clip(kind, statistics->sum_of_squares, statistics->max_abs, limit);
}

bool tensors_plan_clip(ddp_clip kind, double limit, const ddp_statistics *statistics,
                       tensor_pass *pass) {
    if (statistics->not_finite) return false;
    *pass = (tensor_pass){kind == DDP_CLIP_VALUE ? TRANSFORM_CLAMP : TRANSFORM_SCALE, limit};
    float_mode callers = float_mode_set_default();
    bool changes = plan(kind, statistics, &pass->operand);
    float_mode_restore(callers);
    return changes;
}
