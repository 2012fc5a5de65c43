/* The built-in optimizers, each one pass over the caller's arrays. Every kernel set gives the same
 * values, and an element's result does not depend on its position. */
#ifndef DDP_KERNELS_OPTIMIZER_H
#define DDP_KERNELS_OPTIMIZER_H

#include "kernels/reduce.h"

/* What clipping and unscaling have yet to do: multiply, then keep within the limit and its
 * negative. */
typedef struct gradient_treatment {
    double factor, limit;
} gradient_treatment;

#define UNTREATED ((gradient_treatment){1, __builtin_inf()})

/* The arrays are aligned to their elements, and do not overlap. The state's are float64 for a
 * float64 parameter, and otherwise float32. */
typedef struct optimizer_task {
    const ddp_optimizer *group; /* checked, with no default left to fill in */
    int64_t number;             /* of this update, from 1 */
    bool starts_momentum;       /* SGD's is zero and new, so it is not dampened */
    ddp_dtype dtype;
    size_t count;
    const void *gradient;
    gradient_treatment treatment;
    void *parameter;
    float *master;                      /* for 16-bit types; else NULL */
    void *first_moment, *second_moment; /* those that the optimizer uses */
} optimizer_task;

static inline bool optimizer_has_second_moment(const ddp_optimizer *group) {
    return group->kind != DDP_SGD;
}

static inline bool optimizer_has_first_moment(const ddp_optimizer *group) {
    return group->kind != DDP_SGD || group->momentum != 0;
}

/* Runs in the default floating-point mode, whatever the thread's is. */
void kernels_update(const kernel_set *kernels, const optimizer_task *task);

/* Where a master does not round to its 16-bit parameter, the parameter takes its place. An update
 * does this by itself. */
void kernels_follow_parameter(const kernel_set *kernels, ddp_dtype dtype, const void *parameter,
                              float *master, size_t count);

#endif
