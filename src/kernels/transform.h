/* One element-wise pass over a buffer of floats, which also yields the statistics of what it
 * stores. As for reductions, every kernel set gives the scalar reference's bits. */
#ifndef DDP_KERNELS_TRANSFORM_H
#define DDP_KERNELS_TRANSFORM_H

#include "kernels/reduce.h"

typedef enum transform_op {
    TRANSFORM_MEASURE, /* stores nothing */
    TRANSFORM_SCALE,   /* out = operand * in */
    TRANSFORM_ADD,     /* out += operand * in */
    TRANSFORM_CLAMP,   /* out = in, kept within the operand and its negative; a NaN stays */
} transform_op;

typedef struct transform_task {
    transform_op op;
    /* They may differ only to scale or add, and only among float32, float16 and bfloat16. */
    ddp_dtype in_dtype, out_dtype;
    size_t count;
    const void *in;
    void *out;           /* is `in`, with the same dtype, or does not overlap it */
    double operand;      /* first rounded to the accumulator's type */
    reduce_stats *stats; /* added to; may be null */
} transform_task;

/* Runs in the default floating-point mode, whatever the thread's is. */
void kernels_transform(const kernel_set *kernels, const transform_task *task);

/* TRANSFORM_SCALE without statistics. With a factor of 1 it is a cast. */
void kernels_convert(const kernel_set *kernels, ddp_dtype from, const void *in, ddp_dtype to,
                     void *out, size_t count, double factor);

#endif
