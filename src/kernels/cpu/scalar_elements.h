/* Loads, rounds and stores one element, for the scalar reference. */
#ifndef DDP_KERNELS_CPU_SCALAR_ELEMENTS_H
#define DDP_KERNELS_CPU_SCALAR_ELEMENTS_H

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

static inline void record_value(lane_stats *lanes, size_t index, double value) {
    lanes->squares[index % STATS_LANES] += value * value;
    uint64_t magnitude = double_to_bits(__builtin_fabs(value));
    if (magnitude > lanes->max_abs_bits) lanes->max_abs_bits = magnitude;
}

#endif
