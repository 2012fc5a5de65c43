/* The loops of every vector set. The including file defines VECTOR_BYTES and GROUP_VECTORS, the
 * number of accumulator registers, and supplies the operations that vector_types.h declares.
 *
 * A few sources are reduced in one pass, in registers. More would outrun the CPU's prefetchers and
 * cache ways, so they are taken a few at a time over a block whose partial results stay in L1. */
#ifndef DDP_KERNELS_CPU_VECTOR_LOOPS_H
#define DDP_KERNELS_CPU_VECTOR_LOOPS_H

#include "kernels/cpu/vector_arithmetic.h"
#include "kernels/cpu/vector_stats.h"

enum {
    PASS_BUFFERS = 8, /* the most sources, and the most targets, that one pass touches */
    BLOCK_VECTORS = 8192 / VECTOR_BYTES,
};

_Static_assert((GROUP_VECTORS * DOUBLES_PER_VECTOR) % STATS_LANES == 0,
               "every group must start at lane 0");

/* Some of a task's sources, over some of its elements. */
typedef struct pass {
    const void *const *sources;
    const double *multipliers;
    int first_source, end_source;
    int all_sources;
    double divisor;
    void *const *targets;
    int target_count;
    size_t block_start; /* the element that partials[0] starts with */
    vector *partials;   /* the combination of the sources before first_source */
} pass;

SPECIALISED vector load_term(task_kind kind, const pass *p, int source, size_t index) {
    vector values = load_vector(kind, p->sources[source], index);
    return scale_vector(kind, values, kind.fused ? p->multipliers[source] : 1);
}

SPECIALISED void reduce_group(task_kind kind, size_t width, const pass *p, size_t index,
                              vector_stats *stats) {
    size_t step = vector_elements(kind);
    size_t partial = (index - p->block_start) / step;
    vector totals[GROUP_VECTORS];

    int source = p->first_source;
    if (source == 0) {
        UNROLLED
        for (size_t i = 0; i < width; i++) totals[i] = load_term(kind, p, 0, index + i * step);
        source++;
    } else {
        UNROLLED
        for (size_t i = 0; i < width; i++) totals[i] = p->partials[partial + i];
    }
    NOT_UNROLLED
    for (; source < p->end_source; source++) {
        UNROLLED
        for (size_t i = 0; i < width; i++)
            totals[i] =
                combine_vectors(kind, totals[i], load_term(kind, p, source, index + i * step));
    }
    if (p->end_source < p->all_sources) {
        UNROLLED
        for (size_t i = 0; i < width; i++) p->partials[partial + i] = totals[i];
        return;
    }

    UNROLLED
    for (size_t i = 0; i < width; i++) totals[i] = finish_vector(kind, totals[i], p->divisor);
    NOT_UNROLLED
    for (int target = 0; target < p->target_count; target++) {
        void *buffer = p->targets[target];
        UNROLLED
        for (size_t i = 0; i < width; i++) store_vector(kind, buffer, index + i * step, totals[i]);
    }
    if (kind.fused) {
        UNROLLED
        for (size_t i = 0; i < width; i++) record_vector(kind, stats, i, totals[i]);
    }
}

/* The fewest vectors that can be reduced together: statistics need a whole round of lanes. */
SPECIALISED size_t narrowest_group(task_kind kind) {
    return kind.fused ? STATS_LANES / vector_elements(kind) : 1;
}

SPECIALISED void claim_group(const pass *p, size_t offset, size_t bytes) {
    NOT_UNROLLED
    for (int target = 0; target < p->target_count; target++) {
        UNROLLED
        for (size_t at = 0; at < bytes; at += CACHE_LINE)
            claim_ahead(p->targets[target], offset + at);
    }
}

SPECIALISED void run_pass(task_kind kind, const pass *p, size_t end, vector_stats *stats) {
    size_t wide = GROUP_VECTORS * vector_elements(kind);
    size_t narrow = narrowest_group(kind) * vector_elements(kind);
    size_t index = p->block_start;
    size_t size = element_bytes(kind.dtype);
    for (; end - index >= wide; index += wide) {
        if ((end - index - wide) * size >= FETCH_DISTANCE)
            claim_group(p, index * size, wide * size);
        reduce_group(kind, GROUP_VECTORS, p, index, stats);
    }
    for (; index < end; index += narrow) reduce_group(kind, narrowest_group(kind), p, index, stats);
}

static void copy_to_further_targets(const reduce_task *task, size_t offset, size_t bytes) {
    const char *result = (const char *)task->targets[0] + offset;
    for (int target = PASS_BUFFERS; target < task->target_count; target++)
        memmove((char *)task->targets[target] + offset, result, bytes);
}

static inline int at_most_a_pass(int buffers) {
    return buffers < PASS_BUFFERS ? buffers : PASS_BUFFERS;
}

SPECIALISED double divisor_of(task_kind kind, const reduce_task *task) {
    return is_float(kind.dtype) ? float_divisor(task) : task->source_count;
}

SPECIALISED void reduce_in_passes(task_kind kind, const reduce_task *task, size_t first, size_t end,
                                  vector_stats *stats) {
    vector partials[BLOCK_VECTORS];
    bool in_blocks = task->source_count > PASS_BUFFERS || task->target_count > PASS_BUFFERS;
    size_t block = in_blocks ? BLOCK_VECTORS * vector_elements(kind) : end;
    pass p = {.sources = task->sources,
              .multipliers = task->multipliers,
              .all_sources = task->source_count,
              .divisor = divisor_of(kind, task),
              .targets = task->targets,
              .target_count = at_most_a_pass(task->target_count),
              .partials = partials};
    for (p.block_start = first; p.block_start < end; p.block_start += block) {
        if (block > end - p.block_start) block = end - p.block_start;
        for (p.first_source = 0; p.first_source < p.all_sources; p.first_source = p.end_source) {
            p.end_source = p.first_source + at_most_a_pass(p.all_sources - p.first_source);
            run_pass(kind, &p, p.block_start + block, stats);
        }
        size_t size = element_bytes(kind.dtype);
        if (in_blocks) copy_to_further_targets(task, p.block_start * size, block * size);
    }
}

/* Two sources into one or two targets, with no inner loop and every address in a register. An
 * average divides by 2, which compiles to a multiplication. The sources are mostly the targets too,
 * and claiming them costs no more than fetching. */
SPECIALISED void reduce_pair(task_kind kind, const reduce_task *task, size_t first, size_t end,
                             vector_stats *stats) {
    const void *left = task->sources[0];
    const void *right = task->sources[1];
    void *target = task->targets[0];
    void *second_target = task->target_count == 2 ? task->targets[1] : NULL;
    bool writes_elsewhere = (target != left && target != right) ||
                            (second_target && second_target != left && second_target != right);
    double left_multiplier = kind.fused ? task->multipliers[0] : 1;
    double right_multiplier = kind.fused ? task->multipliers[1] : 1;

    size_t step = vector_elements(kind);
    size_t width = narrowest_group(kind);
    size_t size = element_bytes(kind.dtype);
    size_t claims_end = end - size_min(end, FETCH_DISTANCE / size);
    for (size_t start = first; start < end; start += width * step) {
        if (start < claims_end) {
            claim_ahead(left, start * size);
            claim_ahead(right, start * size);
            if (writes_elsewhere) claim_ahead(target, start * size);
            if (writes_elsewhere && second_target) claim_ahead(second_target, start * size);
        }
        UNROLLED
        for (size_t i = 0; i < width; i++) {
            size_t index = start + i * step;
            vector a = scale_vector(kind, load_vector(kind, left, index), left_multiplier);
            vector b = scale_vector(kind, load_vector(kind, right, index), right_multiplier);
            vector result = finish_vector(kind, combine_vectors(kind, a, b), 2);
            store_vector(kind, target, index, result);
            if (second_target) store_vector(kind, second_target, index, result);
            if (kind.fused) record_vector(kind, stats, i, result);
        }
    }
}

static void claim_first_lines(const reduce_task *task, size_t bytes) {
    for (size_t at = 0; at < size_min(bytes, FETCH_DISTANCE); at += CACHE_LINE) {
        for (int target = 0; target < at_most_a_pass(task->target_count); target++)
            __builtin_prefetch((char *)task->targets[target] + at, 1);
    }
}

SPECIALISED size_t reduce_as(task_kind kind, const reduce_task *task, size_t first,
                             lane_stats *lanes) {
    /* No vector holds the 128-bit sum. */
    if (kind.dtype == DDP_INT64 && kind.op == DDP_AVG) return first;

    size_t end = task->count - task->count % (narrowest_group(kind) * vector_elements(kind));
    vector_stats stats;
    if (kind.fused) resume_stats(&stats, lanes);
    if (task->target_count > 1) claim_first_lines(task, (end - first) * element_bytes(kind.dtype));
    bool has_other_divisor = kind.op == DDP_AVG && divisor_of(kind, task) != 2;
    if (task->source_count == 2 && task->target_count <= 2 && !has_other_divisor)
        reduce_pair(kind, task, first, end, &stats);
    else
        reduce_in_passes(kind, task, first, end, &stats);
    if (kind.fused) suspend_stats(kind, &stats, lanes);
    return end;
}

#endif
