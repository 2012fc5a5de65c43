/* Loads, combines and stores one register of accumulators, for any dtype and op. */
#ifndef DDP_KERNELS_CPU_VECTOR_ARITHMETIC_H
#define DDP_KERNELS_CPU_VECTOR_ARITHMETIC_H

#include <string.h>

#include "kernels/cpu/specialise.h"
#include "kernels/cpu/vector_types.h"

/* Integer averages are taken in floating point, which vectors can divide. With at most 1024
 * sources the sum is exact, and a quotient is too far from the next integer to be rounded to it. */
SPECIALISED ddp_dtype accumulator_of(task_kind kind) {
    if (kind.dtype == DDP_FLOAT16 || kind.dtype == DDP_BFLOAT16) return DDP_FLOAT32;
    if (kind.op != DDP_AVG || is_float(kind.dtype)) return kind.dtype;
    return kind.dtype == DDP_INT32 ? DDP_FLOAT64 : DDP_FLOAT32;
}

SPECIALISED size_t element_bytes(ddp_dtype dtype) {
    if (dtype == DDP_INT8 || dtype == DDP_UINT8) return 1;
    if (dtype == DDP_FLOAT16 || dtype == DDP_BFLOAT16) return 2;
    return dtype == DDP_FLOAT32 || dtype == DDP_INT32 ? 4 : 8;
}

SPECIALISED size_t vector_elements(task_kind kind) {
    return VECTOR_BYTES / element_bytes(accumulator_of(kind));
}

/* ---- From and to memory */

/* 1 for each element that is not 0. A comparison yields -1 where it holds. */
SPECIALISED vector truth_values(ddp_dtype type, vector values) {
    if (type == DDP_INT64) return (vector)(((int64s)values == 0) + 1);
    if (type == DDP_INT32) return (vector)(((int32s)values == 0) + 1);
    return (vector)(((int8s)values == 0) + 1);
}

SPECIALISED vector load_vector(task_kind kind, const void *buffer, size_t index) {
    const char *address = (const char *)buffer + index * element_bytes(kind.dtype);
    if (accumulator_of(kind) == kind.dtype) {
        vector values;
        memcpy(&values, address, sizeof values);
        return is_logical(kind.op) ? truth_values(kind.dtype, values) : values;
    }
    if (is_float(kind.dtype)) {
        half_uint16s bits;
        memcpy(&bits, address, sizeof bits);
        if (kind.dtype == DDP_FLOAT16) return (vector)widen_float16s(bits);
        return (vector)(widen_uint16s(bits) << 16);
    }
    if (kind.dtype == DDP_INT32) {
        half_int32s values;
        memcpy(&values, address, sizeof values);
        return (vector) __builtin_convertvector(values, doubles);
    }
    quarter_uint8s bytes;
    memcpy(&bytes, address, sizeof bytes);
    int32s values = (int32s)widen_uint16s(__builtin_convertvector(bytes, half_uint16s));
    if (kind.dtype == DDP_INT8) values = (values ^ 0x80) - 0x80;
    return (vector) __builtin_convertvector(values, floats);
}

/* Takes what finish_vector returns. */
SPECIALISED void store_vector(task_kind kind, void *buffer, size_t index, vector result) {
    char *address = (char *)buffer + index * element_bytes(kind.dtype);
    if (accumulator_of(kind) == kind.dtype) {
        memcpy(address, &result, sizeof result);
    } else if (is_float(kind.dtype)) {
        half_uint16s bits = kind.dtype == DDP_FLOAT16 ? round_to_float16s((floats)result)
                                                      : narrow_to_uint16s((uint32s)result >> 16);
        memcpy(address, &bits, sizeof bits);
    } else if (kind.dtype == DDP_INT32) {
        half_int32s values = __builtin_convertvector((doubles)result, half_int32s);
        memcpy(address, &values, sizeof values);
    } else {
        uint32s values = (uint32s) __builtin_convertvector((floats)result, int32s) & 0xff;
        quarter_uint8s bytes = __builtin_convertvector(narrow_to_uint16s(values), quarter_uint8s);
        memcpy(address, &bytes, sizeof bytes);
    }
}

/* ---- Arithmetic. A comparison yields a mask: all ones in each element where it holds. */

static inline vector choose(vector mask, vector if_set, vector if_clear) {
    return (mask & if_set) | (~mask & if_clear);
}

SPECIALISED vector is_less(ddp_dtype type, vector a, vector b) {
    if (type == DDP_FLOAT32) return (vector)((floats)a < (floats)b);
    if (type == DDP_FLOAT64) return (vector)((doubles)a < (doubles)b);
    if (type == DDP_INT8) return (vector)((int8s)a < (int8s)b);
    if (type == DDP_UINT8) return (vector)((uint8s)a < (uint8s)b);
    if (type == DDP_INT32) return (vector)((int32s)a < (int32s)b);
    return (vector)((int64s)a < (int64s)b);
}

SPECIALISED vector are_equal_floats(ddp_dtype type, vector a, vector b) {
    return type == DDP_FLOAT32 ? (vector)((floats)a == (floats)b)
                               : (vector)((doubles)a == (doubles)b);
}

SPECIALISED vector is_number(ddp_dtype type, vector a) { return are_equal_floats(type, a, a); }

SPECIALISED vector extreme(ddp_dtype type, ddp_op op, vector a, vector b) {
    vector a_wins = op == DDP_MIN ? is_less(type, a, b) : is_less(type, b, a);
    if (!is_float(type)) return choose(a_wins, a, b);
    vector winner = choose(a_wins | ~is_number(type, a), a, b);
    /* Equal floats differ at most in a zero's sign. */
    return choose(are_equal_floats(type, a, b), op == DDP_MIN ? a | b : a & b, winner);
}

SPECIALISED vector add(ddp_dtype type, vector a, vector b) {
    if (type == DDP_FLOAT32) return (vector)((floats)a + (floats)b);
    if (type == DDP_FLOAT64) return (vector)((doubles)a + (doubles)b);
    if (type == DDP_INT32) return (vector)((uint32s)a + (uint32s)b);
    return type == DDP_INT64 ? a + b : (vector)((uint8s)a + (uint8s)b);
}

SPECIALISED vector multiply(ddp_dtype type, vector a, vector b) {
    if (type == DDP_FLOAT32) return (vector)((floats)a * (floats)b);
    if (type == DDP_FLOAT64) return (vector)((doubles)a * (doubles)b);
    if (type == DDP_INT32) return (vector)((uint32s)a * (uint32s)b);
    return type == DDP_INT64 ? a * b : (vector)((uint8s)a * (uint8s)b);
}

SPECIALISED vector combine_vectors(task_kind kind, vector a, vector b) {
    ddp_dtype type = accumulator_of(kind);
    if (kind.op == DDP_MIN || kind.op == DDP_MAX) return extreme(type, kind.op, a, b);
    if (kind.op == DDP_BIT_AND || kind.op == DDP_LOGICAL_AND) return a & b;
    if (kind.op == DDP_BIT_OR || kind.op == DDP_LOGICAL_OR) return a | b;
    if (kind.op == DDP_BIT_XOR || kind.op == DDP_LOGICAL_XOR) return a ^ b;
    return kind.op == DDP_PROD ? multiply(type, a, b) : add(type, a, b);
}

SPECIALISED vector scale_vector(task_kind kind, vector values, double multiplier) {
    if (!kind.fused) return values;
    if (kind.dtype == DDP_FLOAT64) return (vector)((doubles)values * multiplier);
    return (vector)((floats)values * (float)multiplier);
}

/* Turns the combination of all sources into the result. */
SPECIALISED vector finish_vector(task_kind kind, vector total, double divisor) {
    if (kind.op == DDP_AVG)
        total = accumulator_of(kind) == DDP_FLOAT64 ? (vector)((doubles)total / divisor)
                                                    : (vector)((floats)total / (float)divisor);
    if (!is_float(kind.dtype)) return total;
    if (kind.dtype == DDP_FLOAT64)
        return choose(is_number(DDP_FLOAT64, total), total, (vector){0} + FLOAT64_NAN);
    uint32s bits = (uint32s)replace_nans((floats)total, (floats)((uint32s){0} + FLOAT32_NAN));
    /* To nearest even: adding just under a half rounds ties down, so odd values add one more. */
    if (kind.dtype == DDP_BFLOAT16) bits = (bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000;
    return (vector)bits;
}

#endif
