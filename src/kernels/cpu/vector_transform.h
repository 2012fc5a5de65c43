/* The transform loop of every vector set, made of the fused pass's own steps. */
#ifndef DDP_KERNELS_CPU_VECTOR_TRANSFORM_H
#define DDP_KERNELS_CPU_VECTOR_TRANSFORM_H

#include "kernels/cpu/specialise_transform.h"
#include "kernels/cpu/vector_stats.h"

SPECIALISED task_kind fused_kind(ddp_dtype dtype) { return (task_kind){dtype, DDP_SUM, true}; }

SPECIALISED vector repeated(ddp_dtype accumulator, double value) {
    if (accumulator == DDP_FLOAT64) return (vector){0} + double_to_bits(value);
    return (vector)((uint32s){0} + float_to_bits((float)value));
}

SPECIALISED vector clamp_vector(ddp_dtype accumulator, vector values, double limit) {
    vector most = repeated(accumulator, limit);
    vector least = repeated(accumulator, -limit);
    values = choose(is_less(accumulator, most, values), most, values);
    return choose(is_less(accumulator, values, least), least, values);
}

SPECIALISED vector transform_vector(transform_kind kind, const void *in, void *out, size_t index,
                                    double operand) {
    task_kind stored = fused_kind(kind.out);
    vector values = load_vector(fused_kind(kind.in), in, index);
    if (kind.op == TRANSFORM_MEASURE) return values;
    values = kind.op == TRANSFORM_CLAMP ? clamp_vector(accumulator_of(stored), values, operand)
                                        : scale_vector(stored, values, operand);
    if (kind.op == TRANSFORM_ADD)
        values = combine_vectors(stored, load_vector(stored, out, index), values);
    values = finish_vector(stored, values, 1);
    store_vector(stored, out, index, values);
    return values;
}

SPECIALISED size_t transform_as(transform_kind kind, const transform_task *task, size_t first,
                                lane_stats *lanes) {
    task_kind stored = fused_kind(kind.out);
    const void *in = task->in;
    void *out = task->out;
    double operand = task->operand;
    size_t step = vector_elements(stored);
    size_t width = STATS_LANES / step;
    size_t end = task->count - task->count % STATS_LANES;
    size_t claims_end = end - size_min(end, FETCH_DISTANCE / element_bytes(kind.out));
    vector_stats stats;
    resume_stats(&stats, lanes);
    for (size_t start = first; start < end; start += STATS_LANES) {
        fetch_ahead(in, start * element_bytes(kind.in));
        if (kind.op != TRANSFORM_MEASURE && start < claims_end)
            claim_ahead(out, start * element_bytes(kind.out));
        UNROLLED
        for (size_t i = 0; i < width; i++) {
            record_vector(stored, &stats, i,
                          transform_vector(kind, in, out, start + i * step, operand));
        }
    }
    suspend_stats(stored, &stats, lanes);
    return end;
}

#endif
