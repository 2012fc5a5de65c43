/* Splits a task between a vector set and the scalar reference, and sums up its statistics. */

#include "kernels/cpu/float_bits.h"
#include "kernels/cpu/set.h"

/* A shorter task is done before a vector loop has started. */
enum { FEWEST_FOR_VECTORS = 8, FEWEST_BYTES_TO_COPY = 4096 };

static inline void reduce_all(const kernel_set *kernels, const reduce_task *task,
                              lane_stats *lanes) {
    size_t done = 0;
    if (task->count >= FEWEST_FOR_VECTORS && kernels->reduce_vectors)
        done = kernels->reduce_vectors(task, lanes);
    if (done < task->count) scalar_reduce(task, done, lanes);
}

static void add_up(lane_stats *lanes, reduce_stats *stats) {
    double max_abs = double_from_bits(lanes->max_abs_bits);
    if (!__builtin_isfinite(max_abs)) {
        stats->not_finite = true;
        return;
    }
    for (int half = STATS_LANES / 2; half > 0; half /= 2)
        for (int lane = 0; lane < half; lane++) lanes->squares[lane] += lanes->squares[lane + half];
    stats->sum_of_squares += lanes->squares[0];
    if (max_abs > stats->max_abs) stats->max_abs = max_abs;
}

/* These two are not inlined, so that their arithmetic cannot be moved past a change of
 * floating-point mode. */

__attribute__((noinline)) static void reduce_fused(const kernel_set *kernels,
                                                   const reduce_task *task) {
    lane_stats lanes = {{0}, 0};
    reduce_all(kernels, task, &lanes);
    add_up(&lanes, task->stats);
}

__attribute__((noinline)) static void transform_all(const kernel_set *kernels,
                                                    const transform_task *task) {
    lane_stats lanes = {{0}, 0};
    size_t done = kernels->transform_vectors ? kernels->transform_vectors(task, &lanes) : 0;
    if (done < task->count) scalar_transform(task, done, &lanes);
    if (task->stats) add_up(&lanes, task->stats);
}

void kernels_transform(const kernel_set *kernels, const transform_task *task) {
    float_mode saved = float_mode_set_default();
    transform_all(kernels, task);
    float_mode_restore(saved);
}

void kernels_copy(const kernel_set *kernels, void *target, const void *source, size_t bytes) {
    if (kernels->copy && bytes >= FEWEST_BYTES_TO_COPY) {
        kernels->copy(target, source, bytes);
    } else {
        memcpy(target, source, bytes);
    }
}

void kernels_convert(const kernel_set *kernels, ddp_dtype from, const void *in, ddp_dtype to,
                     void *out, size_t count, double factor) {
    kernels_transform(kernels, &(transform_task){.op = TRANSFORM_SCALE,
                                                 .in_dtype = from,
                                                 .out_dtype = to,
                                                 .count = count,
                                                 .in = in,
                                                 .out = out,
                                                 .operand = factor});
}

void kernels_reduce(const kernel_set *kernels, const reduce_task *task) {
    float_mode saved = float_mode_set_default();
    if (task->stats)
        reduce_fused(kernels, task);
    else
        reduce_all(kernels, task, NULL);
    float_mode_restore(saved);
}
