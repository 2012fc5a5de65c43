/* The reference: one element at a time. It also finishes what a vector set leaves over. */
#include "kernels/cpu/scalar_elements.h"
#include "kernels/cpu/specialise_transform.h"
#include "kernels/cpu/update_loops.h"

/* ---- Floats */

/* IEEE 754's minimum: a NaN wins, and -0 is below +0. */
static inline double minimum(double a, double b) {
    return __builtin_isnan(a) || a < b || (a == b && __builtin_signbit(a)) ? a : b;
}

SPECIALISED double combine_floats(task_kind kind, double a, double b) {
    if (kind.op == DDP_MIN) return minimum(a, b);
    if (kind.op == DDP_MAX) return -minimum(-a, -b);
    return round_to_accumulator(kind.dtype, kind.op == DDP_PROD ? a * b : a + b);
}

SPECIALISED double float_term(task_kind kind, const reduce_task *task, int source, size_t index) {
    double value = decode_float(kind.dtype, load_bits(kind.dtype, task->sources[source], index));
    if (!kind.fused) return value;
    double multiplier = round_to_accumulator(kind.dtype, task->multipliers[source]);
    return round_to_accumulator(kind.dtype, multiplier * value);
}

SPECIALISED int64_t float_result(task_kind kind, const reduce_task *task, size_t index) {
    double total = float_term(kind, task, 0, index);
    for (int source = 1; source < task->source_count; source++)
        total = combine_floats(kind, total, float_term(kind, task, source, index));
    if (kind.op == DDP_AVG) total /= round_to_accumulator(kind.dtype, float_divisor(task));
    return encode_float(kind.dtype, total);
}

/* ---- Integers: carried in 64 bits, whose low bits wrap as the narrower type's would. */

SPECIALISED int64_t combine_integers(ddp_op op, int64_t a, int64_t b) {
    if (op == DDP_MIN) return a < b ? a : b;
    if (op == DDP_MAX) return a > b ? a : b;
    if (op == DDP_BIT_AND || op == DDP_LOGICAL_AND) return a & b;
    if (op == DDP_BIT_OR || op == DDP_LOGICAL_OR) return a | b;
    if (op == DDP_BIT_XOR || op == DDP_LOGICAL_XOR) return a ^ b;
    return (int64_t)(op == DDP_PROD ? (uint64_t)a * (uint64_t)b : (uint64_t)a + (uint64_t)b);
}

static int64_t int64_average(const reduce_task *task, size_t index) {
    __int128_t total = 0;
    for (int source = 0; source < task->source_count; source++)
        total += load_bits(DDP_INT64, task->sources[source], index);
    return (int64_t)(total / task->source_count);
}

SPECIALISED int64_t integer_term(task_kind kind, const reduce_task *task, int source,
                                 size_t index) {
    int64_t value = load_bits(kind.dtype, task->sources[source], index);
    return is_logical(kind.op) ? value != 0 : value;
}

SPECIALISED int64_t integer_result(task_kind kind, const reduce_task *task, size_t index) {
    if (kind.op == DDP_AVG && kind.dtype == DDP_INT64) return int64_average(task, index);
    int64_t total = integer_term(kind, task, 0, index);
    for (int source = 1; source < task->source_count; source++)
        total = combine_integers(kind.op, total, integer_term(kind, task, source, index));
    return kind.op == DDP_AVG ? total / task->source_count : total;
}

/* ---- The loop */

SPECIALISED size_t reduce_as(task_kind kind, const reduce_task *task, size_t first,
                             lane_stats *lanes) {
    for (size_t index = first; index < task->count; index++) {
        int64_t bits = is_float(kind.dtype) ? float_result(kind, task, index)
                                            : integer_result(kind, task, index);
        for (int target = 0; target < task->target_count; target++)
            store_bits(kind.dtype, task->targets[target], index, bits);
        if (kind.fused) record_value(lanes, index, decode_float(kind.dtype, bits));
    }
    return task->count;
}

void scalar_reduce(const reduce_task *task, size_t first, lane_stats *lanes) {
    reduce_specialised(task, first, lanes);
}

/* ---- Transforms */

SPECIALISED double transformed(transform_kind kind, const transform_task *task, size_t index) {
    double value = decode_float(kind.in, load_bits(kind.in, task->in, index));
    double operand = round_to_accumulator(kind.out, task->operand);
    if (kind.op == TRANSFORM_MEASURE) return value;
    if (kind.op == TRANSFORM_CLAMP) {
        if (value > operand) return operand;
        return value < -operand ? -operand : value;
    }
    double product = round_to_accumulator(kind.out, operand * value);
    if (kind.op == TRANSFORM_SCALE) return product;
    double before = decode_float(kind.out, load_bits(kind.out, task->out, index));
    return round_to_accumulator(kind.out, before + product);
}

SPECIALISED size_t transform_as(transform_kind kind, const transform_task *task, size_t first,
                                lane_stats *lanes) {
    for (size_t index = first; index < task->count; index++) {
        int64_t bits = encode_float(kind.out, transformed(kind, task, index));
        if (kind.op != TRANSFORM_MEASURE) store_bits(kind.out, task->out, index, bits);
        record_value(lanes, index, decode_float(kind.out, bits));
    }
    return task->count;
}

void scalar_transform(const transform_task *task, size_t first, lane_stats *lanes) {
    transform_specialised(task, first, lanes);
}

void scalar_update(const update_run *run) { update_specialised(run); }
