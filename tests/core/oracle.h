// Seeded inputs, and what their reduction must be, computed in float64 or 128-bit integers without
// any code of the library.
#ifndef DDP_TESTS_CORE_ORACLE_H
#define DDP_TESTS_CORE_ORACLE_H

#include <algorithm>
#include <cmath>
#include <cstring>

#include "ddp_abi.h"

namespace oracle {

inline uint64_t random_bits(uint64_t seed, int rank, size_t index) {
    uint64_t x = (seed * 1031 + rank + 1) * 0x9e3779b97f4a7c15 + index * 0xd1b54a32d192ed03;
    x = (x ^ (x >> 31)) * 0xbf58476d1ce4e5b9;
    return x ^ (x >> 29);
}

struct FloatFormat {
    int exponent_bits, fraction_bits;
};

inline bool is_float(ddp_dtype dtype) { return dtype <= DDP_BFLOAT16; }

inline FloatFormat format_of(ddp_dtype dtype) {
    const FloatFormat formats[] = {{0, 0}, {8, 23}, {11, 52}, {5, 10}, {8, 7}};
    return formats[dtype];
}

// The bits of an element: any integer, or a float of either sign and a magnitude in [0.5, 2).
inline uint64_t input_bits(ddp_dtype dtype, uint64_t seed, int rank, size_t index) {
    const uint64_t bits = random_bits(seed, rank, index);
    if (!is_float(dtype)) return bits;
    const auto [exponent_bits, fraction_bits] = format_of(dtype);
    const uint64_t exponent = (1U << (exponent_bits - 1)) - 1 - (bits >> 62 & 1);
    return ((bits >> 63) << exponent_bits | exponent) << fraction_bits |
           (bits & ((uint64_t{1} << fraction_bits) - 1));
}

inline void fill(void *data, size_t count, ddp_dtype dtype, uint64_t seed, int rank) {
    const size_t size = ddp_dtype_size(dtype);
    for (size_t i = 0; i < count; i++) {
        const uint64_t bits = input_bits(dtype, seed, rank, i);
        std::memcpy(static_cast<char *>(data) + i * size, &bits, size);
    }
}

inline uint64_t bits_at(const void *data, size_t index, ddp_dtype dtype) {
    uint64_t bits = 0;
    const size_t size = ddp_dtype_size(dtype);
    std::memcpy(&bits, static_cast<const char *>(data) + index * size, size);
    return bits;
}

inline double to_double(uint64_t bits, ddp_dtype dtype) {
    const auto [exponent_bits, fraction_bits] = format_of(dtype);
    const uint64_t one = uint64_t{1} << fraction_bits;
    const int exponent = static_cast<int>(bits >> fraction_bits & ((1U << exponent_bits) - 1));
    const int bias = (1 << (exponent_bits - 1)) - 1;
    const auto digits = static_cast<double>((bits & (one - 1)) + (exponent ? one : 0));
    const double magnitude = std::ldexp(digits, std::max(exponent, 1) - bias - fraction_bits);
    return bits >> (exponent_bits + fraction_bits) & 1 ? -magnitude : magnitude;
}

inline __int128 to_integer(uint64_t bits, ddp_dtype dtype) {
    if (dtype == DDP_UINT8) return bits & 0xFF;
    const size_t unused = 64 - 8 * ddp_dtype_size(dtype);
    return static_cast<int64_t>(bits << unused) >> unused;
}

template <typename Number> Number combine(ddp_op op, Number a, Number b) {
    if (op == DDP_MIN) return std::min(a, b);
    if (op == DDP_MAX) return std::max(a, b);
    return op == DDP_PROD ? a * b : a + b;
}

inline bool float_is_right(uint64_t bits, ddp_dtype dtype, ddp_op op, uint64_t seed, int ranks,
                           size_t index) {
    double exact = to_double(input_bits(dtype, seed, 0, index), dtype);
    for (int rank = 1; rank < ranks; rank++) {
        exact = combine(op, exact, to_double(input_bits(dtype, seed, rank, index), dtype));
    }
    if (op == DDP_AVG) exact /= ranks;
    const double got = to_double(bits, dtype);
    if (op == DDP_MIN || op == DDP_MAX) return got == exact;
    // A rounding in the accumulator for each rank, and only one to the stored type.
    const double accumulator = std::ldexp(1, dtype == DDP_FLOAT64 ? -52 : -23);
    const double stored = std::ldexp(1, -format_of(dtype).fraction_bits - 1);
    const double largest_partial = op == DDP_PROD ? std::abs(exact) : 2.0 * ranks;
    return std::abs(got - exact) <=
           ranks * accumulator * largest_partial + stored * std::abs(exact);
}

inline bool integer_is_right(uint64_t bits, ddp_dtype dtype, ddp_op op, uint64_t seed, int ranks,
                             size_t index) {
    __int128 exact = to_integer(input_bits(dtype, seed, 0, index), dtype);
    for (int rank = 1; rank < ranks; rank++) {
        exact = combine(op, exact, to_integer(input_bits(dtype, seed, rank, index), dtype));
        if (op == DDP_PROD) exact = static_cast<int64_t>(exact);
    }
    if (op == DDP_AVG) exact /= ranks;
    return to_integer(bits, dtype) == to_integer(static_cast<uint64_t>(exact), dtype);
}

// The index of the first element that is wrong, or count.
inline size_t first_wrong(const void *out, size_t count, ddp_dtype dtype, ddp_op op, uint64_t seed,
                          int ranks) {
    const auto is_right = is_float(dtype) ? float_is_right : integer_is_right;
    size_t i = 0;
    while (i < count && is_right(bits_at(out, i, dtype), dtype, op, seed, ranks, i)) i++;
    return i;
}

} // namespace oracle

#endif
