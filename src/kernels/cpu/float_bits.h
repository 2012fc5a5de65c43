/* Floats as bits, and the 16-bit formats. Roundings are to nearest, ties to even. */
#ifndef DDP_KERNELS_CPU_FLOAT_BITS_H
#define DDP_KERNELS_CPU_FLOAT_BITS_H

#include <stdint.h>
#include <string.h>

#include "kernels/cpu/set.h"

static inline uint32_t float_to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint64_t double_to_bits(double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline double double_from_bits(uint64_t bits) {
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Divides by 2^places. Adding just under a half rounds ties down, so odd quotients add one more. */
static inline uint32_t shift_rounded(uint32_t bits, int places) {
    uint32_t under_half = (UINT32_C(1) << (places - 1)) - 1;
    return (bits + under_half + ((bits >> places) & 1)) >> places;
}

static inline float bfloat16_widen(uint16_t bits) { return float_from_bits((uint32_t)bits << 16); }

/* A NaN must be the canonical one. */
static inline uint16_t bfloat16_round(float value) {
    return (uint16_t)shift_rounded(float_to_bits(value), 16);
}

enum {
    FLOAT16_INFINITY = 0x7c00,
    FLOAT16_MIN_NORMAL = 0x0400,
    FLOAT16_DROPPED_BITS = 23 - 10,
    FLOAT16_BIAS_GAP = (127 - 15) << 23,
};

static inline float float16_widen(uint16_t bits) {
    uint32_t sign = (uint32_t)(bits & 0x8000) << 16;
    uint32_t magnitude = bits & 0x7fff;
    if (magnitude < FLOAT16_MIN_NORMAL)
        return float_from_bits(sign | float_to_bits((float)magnitude * 0x1p-24F));
    uint32_t shifted = magnitude << FLOAT16_DROPPED_BITS;
    if (magnitude >= FLOAT16_INFINITY) return float_from_bits(sign | 0x7f800000 | shifted);
    return float_from_bits(sign | (shifted + FLOAT16_BIAS_GAP));
}

static inline uint16_t float16_round(float value) {
    if (__builtin_isnan(value)) return FLOAT16_NAN;
    uint32_t sign = (float_to_bits(value) >> 16) & 0x8000;
    float magnitude = __builtin_fabsf(value);
    if (magnitude >= 0x1p16F) return (uint16_t)(sign | FLOAT16_INFINITY);
    /* Floats just above 0.5 are 2^-24 apart, as float16's subnormals are: the addition rounds. */
    if (magnitude < 0x1p-14F)
        return (uint16_t)(sign | (float_to_bits(magnitude + 0.5F) - float_to_bits(0.5F)));
    uint32_t rebiased = float_to_bits(magnitude) - FLOAT16_BIAS_GAP;
    return (uint16_t)(sign | shift_rounded(rebiased, FLOAT16_DROPPED_BITS));
}

#endif
