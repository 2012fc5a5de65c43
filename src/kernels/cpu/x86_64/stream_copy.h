/* A large copy of float32, such as a gradient's into its bucket, with stores that pass the caches
 * by. The target is then not read first, which spares a third of the traffic. The including file
 * supplies stream_vector. */
#ifndef DDP_KERNELS_CPU_X86_64_STREAM_COPY_H
#define DDP_KERNELS_CPU_X86_64_STREAM_COPY_H

#include <immintrin.h>

#include "kernels/cpu/vector_transform.h"

/* A smaller target may still be in the core's own cache when it is read. */
enum { FEWEST_BYTES_TO_STREAM = 2 << 20 };

static inline void stream_vector(float *aligned, vector values);

/* The gain is known only for AMD's cores, so the others keep their ordinary stores. */
static inline bool is_worth_streaming(const transform_task *task) {
    return task->count >= FEWEST_BYTES_TO_STREAM / sizeof(float) && task->op == TRANSFORM_SCALE &&
           task->in_dtype == DDP_FLOAT32 && task->out_dtype == DDP_FLOAT32 &&
           task->in != task->out && (uintptr_t)task->out % CACHE_LINE == 0 &&
           __builtin_cpu_is("amd");
}

/* As transform_as. */
static inline size_t stream_copy(const transform_task *task, lane_stats *lanes) {
    const task_kind kind = fused_kind(DDP_FLOAT32);
    const float *in = task->in;
    float *out = task->out;
    double factor = task->operand;
    size_t end = task->count - task->count % STATS_LANES;
    vector_stats stats;
    resume_stats(&stats, lanes);
    for (size_t start = 0; start < end; start += STATS_LANES) {
        fetch_ahead(in, start * sizeof *in);
        UNROLLED
        for (size_t i = 0; i < STATS_LANES / FLOATS_PER_VECTOR; i++) {
            size_t index = start + i * FLOATS_PER_VECTOR;
            vector values = scale_vector(kind, load_vector(kind, in, index), factor);
            values = finish_vector(kind, values, 1);
            stream_vector(out + index, values);
            record_vector(kind, &stats, i, values);
        }
    }
    _mm_sfence(); /* or a later store could tell another rank of them before they have landed */
    suspend_stats(kind, &stats, lanes);
    return end;
}

#endif
