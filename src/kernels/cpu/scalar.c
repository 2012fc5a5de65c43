/* The reference: one element at a time. It also finishes what a vector set leaves over. */
#include "kernels/cpu/float_bits.h"
#include "kernels/cpu/specialise.h"

/* Buffers have any alignment, and hold whatever type their owner declared. */
typedef uint16_t unaligned_uint16 __attribute__((aligned(1), may_alias));
typedef int32_t unaligned_int32 __attribute__((aligned(1), may_alias));
typedef int64_t unaligned_int64 __attribute__((aligned(1), may_alias));

SPECIALISED int64_t load_bits(ddp_dtype dtype, const void *buffer, size_t index) {
    switch (dtype) {
    case DDP_INT8:
        return ((const int8_t *)buffer)[index];
    case DDP_UINT8:
        return ((const uint8_t *)buffer)[index];
    case DDP_FLOAT16:
    case DDP_BFLOAT16:
        return ((const unaligned_uint16 *)buffer)[index];
    case DDP_FLOAT32:
    case DDP_INT32:
        return ((const unaligned_int32 *)buffer)[index];
    default:
        return ((const unaligned_int64 *)buffer)[index];
    }
}

SPECIALISED void store_bits(ddp_dtype dtype, void *buffer, size_t index, int64_t bits) {
    switch (dtype) {
    case DDP_INT8:
    case DDP_UINT8:
        ((uint8_t *)buffer)[index] = (uint8_t)bits;
        break;
    case DDP_FLOAT16:
    case DDP_BFLOAT16:
        ((unaligned_uint16 *)buffer)[index] = (uint16_t)bits;
        break;
    case DDP_FLOAT32:
    case DDP_INT32:
        ((unaligned_int32 *)buffer)[index] = (int32_t)bits;
        break;
    default:
        ((unaligned_int64 *)buffer)[index] = bits;
    }
}

/* ---- Floats: carried as doubles, and rounded to the accumulator's type after each operation.
 * That gives float32 arithmetic exactly, since a double has over twice the precision. */

SPECIALISED double round_to_accumulator(ddp_dtype dtype, double value) {
    return dtype == DDP_FLOAT64 ? value : (double)(float)value;
}

SPECIALISED double decode_float(ddp_dtype dtype, int64_t bits) {
    if (dtype == DDP_FLOAT64) return double_from_bits((uint64_t)bits);
    if (dtype == DDP_FLOAT32) return float_from_bits((uint32_t)bits);
    return dtype == DDP_FLOAT16 ? float16_widen((uint16_t)bits) : bfloat16_widen((uint16_t)bits);
}

SPECIALISED int64_t encode_float(ddp_dtype dtype, double value) {
    if (__builtin_isnan(value)) value = double_from_bits(FLOAT64_NAN);
    if (dtype == DDP_FLOAT64) return (int64_t)double_to_bits(value);
    if (dtype == DDP_FLOAT32) return float_to_bits((float)value);
    return dtype == DDP_FLOAT16 ? float16_round((float)value) : bfloat16_round((float)value);
}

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

static inline void record_value(lane_stats *lanes, size_t index, double value) {
    lanes->squares[index % STATS_LANES] += value * value;
    uint64_t magnitude = double_to_bits(__builtin_fabs(value));
    if (magnitude > lanes->max_abs_bits) lanes->max_abs_bits = magnitude;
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
