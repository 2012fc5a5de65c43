#include "train/tensors.h"

#include "base/settings.h"

/* As in PyTorch, so that a norm of 0 divides nothing by zero. */
#define NORM_GUARD 1e-6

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
__attribute__((noinline)) static void
divide_by_norm(ddp_clip kind, const ddp_statistics *statistics, double *limit) {
    double norm =
        kind == DDP_CLIP_NORM_2 ? __builtin_sqrt(statistics->sum_of_squares) : statistics->max_abs;
    *limit /= norm + NORM_GUARD;
}

bool tensors_plan_clip(ddp_clip kind, double limit, const ddp_statistics *statistics,
                       tensor_pass *pass) {
    if (statistics->not_finite) return false;
    *pass = (tensor_pass){kind == DDP_CLIP_VALUE ? TRANSFORM_CLAMP : TRANSFORM_SCALE, limit};
    if (kind == DDP_CLIP_VALUE) return statistics->max_abs > limit;
    float_mode callers = float_mode_set_default();
    divide_by_norm(kind, statistics, &pass->operand);
    float_mode_restore(callers);
    return pass->operand < 1;
}
