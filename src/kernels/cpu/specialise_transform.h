/* As specialise.h, for transforms: the including file defines transform_as, and calls
 * transform_specialised. */
#ifndef DDP_KERNELS_CPU_SPECIALISE_TRANSFORM_H
#define DDP_KERNELS_CPU_SPECIALISE_TRANSFORM_H

#include "kernels/cpu/specialise.h"

typedef struct transform_kind {
    transform_op op;
    ddp_dtype in, out;
} transform_kind;

/* Does elements from `first` on, and returns the index of the first one left. */
SPECIALISED size_t transform_as(transform_kind kind, const transform_task *task, size_t first,
                                lane_stats *lanes);

SPECIALISED size_t transform_from(transform_op op, ddp_dtype out, const transform_task *task,
                                  size_t first, lane_stats *lanes) {
    if (out == DDP_FLOAT64) return transform_as((transform_kind){op, out, out}, task, first, lanes);
    if (task->in_dtype == DDP_FLOAT16)
        return transform_as((transform_kind){op, DDP_FLOAT16, out}, task, first, lanes);
    if (task->in_dtype == DDP_BFLOAT16)
        return transform_as((transform_kind){op, DDP_BFLOAT16, out}, task, first, lanes);
    return transform_as((transform_kind){op, DDP_FLOAT32, out}, task, first, lanes);
}

SPECIALISED size_t transform_to(ddp_dtype out, const transform_task *task, size_t first,
                                lane_stats *lanes) {
    switch (task->op) {
    case TRANSFORM_MEASURE:
        return transform_as((transform_kind){TRANSFORM_MEASURE, out, out}, task, first, lanes);
    case TRANSFORM_CLAMP:
        return transform_as((transform_kind){TRANSFORM_CLAMP, out, out}, task, first, lanes);
    case TRANSFORM_SCALE:
        return transform_from(TRANSFORM_SCALE, out, task, first, lanes);
    default:
        return transform_from(TRANSFORM_ADD, out, task, first, lanes);
    }
}

static size_t transform_specialised(const transform_task *task, size_t first, lane_stats *lanes) {
    switch (task->out_dtype) {
    case DDP_FLOAT32:
        return transform_to(DDP_FLOAT32, task, first, lanes);
    case DDP_FLOAT16:
        return transform_to(DDP_FLOAT16, task, first, lanes);
    case DDP_BFLOAT16:
        return transform_to(DDP_BFLOAT16, task, first, lanes);
    default:
        return transform_to(DDP_FLOAT64, task, first, lanes);
    }
}

#endif
