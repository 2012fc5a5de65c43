/* Passes over lists of buffers on a device, with the CPU kernels' bits in every element. The order
 * of a sum of squares follows from the counts and dtypes alone, so it is the same in every run and
 * on every kind of GPU. All need gpu_enter, take a place in a stream, and never wait for it. */
#ifndef DDP_KERNELS_CUDA_PASSES_H
#define DDP_KERNELS_CUDA_PASSES_H

#include "kernels/cuda/gpu.h"
#include "kernels/transform.h"

/* Loads every kernel now, since loading one later could wait for a collective that is stuck.
 * DDP_ERROR_UNSUPPORTED if the library has none for this device. Cheap from the second time on. */
ddp_status gpu_load_kernels(gpu *self, const char *function);

/* As in transform_task. Any alignment of whole elements. */
typedef struct gpu_segment {
    const void *in;
    void *out;
    size_t count;
    ddp_dtype in_dtype, out_dtype;
} gpu_segment;

/* Scratch memory for statistics, of a fixed size, for passes that follow each other on a device. */
typedef struct gpu_workspace gpu_workspace;
ddp_status gpu_workspace_create(gpu *self, gpu_workspace **created);
void gpu_workspace_destroy(gpu *self, gpu_workspace *workspace);

/* The pointers but `workspace` are to the device's memory, and each may be NULL. */
typedef struct gpu_pass {
    transform_op op;
    double operand;
    const float *multiplier, *divisor; /* of the operand, in float64, before it is rounded */

    /* The pass does nothing, not even to `statistics`, if these are not finite. With a `clip` the
     * operand is its limit, `op` is ignored, and it does nothing where tensors_plan_clip would. The
     * multiplier then applies only to the limit of DDP_CLIP_VALUE, after that decision. */
    const ddp_device_statistics *guard;
    ddp_clip clip;

    /* Overwritten with those of what is stored; `tensor` is the segment's index. */
    ddp_device_statistics *statistics;
    const float *statistics_divisor; /* for values that stay multiplied by a loss scale */
    gpu_workspace *workspace;        /* needed for statistics */
} gpu_pass;

ddp_status gpu_transform(gpu *self, const gpu_pass *pass, const gpu_segment *segments, size_t count,
                         gpu_stream stream);

/* Copies the bits of each segment, whose dtypes are equal: packs a bucket, or unpacks it. */
ddp_status gpu_move(gpu *self, const gpu_segment *segments, size_t count, gpu_stream stream);

/* Adds up the parts in their order, and names no tensor. The total is not finite if the word
 * `spoiled`, which may be NULL or pinned, is not 0. */
ddp_status gpu_combine_statistics(gpu *self, const ddp_device_statistics *parts, size_t count,
                                  const uint32_t *spoiled, ddp_device_statistics *total,
                                  gpu_stream stream);

/* With x = in * (factor / *scale) + residual: wire = x, or x * *scale as float16, rounded; and
 * next_residual is what that rounding lost of x. The residuals are bfloat16, both or neither. */
typedef struct gpu_compression {
    const float *in;
    void *wire;
    size_t count;
    ddp_dtype dtype;
    double factor;
    const float *scale;
    const void *residual;
    void *next_residual;
} gpu_compression;

ddp_status gpu_compress(gpu *self, const gpu_compression *task, gpu_stream stream);

/* Counts a step in a loss scaler's pinned record, and leaves the new scale in *scale too. */
struct scaler_record;
ddp_status gpu_count_step(gpu *self, struct scaler_record *record, float *scale,
                          const ddp_device_statistics *statistics, gpu_stream stream);

#endif
