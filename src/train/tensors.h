/* Passes over lists of tensors. Arguments are checked by the caller, and names are not null. */
#ifndef DDP_TRAIN_TENSORS_H
#define DDP_TRAIN_TENSORS_H

#include "kernels/transform.h"
#include "train/statistics.h"

/* What a pass does to each element. A factor of 1 in place is TRANSFORM_MEASURE. */
typedef struct tensor_pass {
    transform_op op;
    double operand;
} tensor_pass;

/* As LIBDDP_KERNELS says now. */
ddp_status tensors_select_kernels(const kernel_set **kernels);

/* Adds the result's statistics to *stats. */
void tensor_transform(const kernel_set *kernels, tensor_pass pass, const ddp_tensor *in,
                      const ddp_tensor *out, reduce_stats *stats);
bool tensor_is_finite(const kernel_set *kernels, const ddp_tensor *tensor);

ddp_statistics tensors_transform(const kernel_set *kernels, tensor_pass pass, const ddp_tensor *in,
                                 const ddp_tensor *out, size_t count);

/* False if clipping would change nothing. */
bool tensors_plan_clip(ddp_clip kind, double limit, const ddp_statistics *statistics,
                       tensor_pass *pass);

#endif
