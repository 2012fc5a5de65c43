// What the kernels should compute, worked out from the formats' definitions with none of their
// code.
#ifndef DDP_TESTS_KERNELS_ORACLE_H
#define DDP_TESTS_KERNELS_ORACLE_H

#include <cstdint>
#include <vector>

#include "ddp_abi.h"

// Elements as bit patterns, zero-extended.
using Elements = std::vector<uint64_t>;

struct Format {
    ddp_dtype dtype;
    const char *name;
    int bits;
    int fraction_bits; // 0 for integers

    bool is_float() const { return fraction_bits > 0; }
    size_t bytes() const { return static_cast<size_t>(bits) / 8; }
    uint64_t sign() const { return uint64_t{1} << (bits - 1); }
    uint64_t mask() const { return sign() | (sign() - 1); }

    // For floats.
    uint64_t min_normal() const { return uint64_t{1} << fraction_bits; }
    uint64_t infinity() const { return sign() - min_normal(); }
    uint64_t nan() const { return infinity() | min_normal() / 2; }
    double decode(uint64_t pattern) const;
    uint64_t encode(double value) const; // to nearest even
};

inline constexpr Format float32{DDP_FLOAT32, "float32", 32, 23};
inline constexpr Format float64{DDP_FLOAT64, "float64", 64, 52};
inline constexpr Format float16{DDP_FLOAT16, "float16", 16, 10};
inline constexpr Format bfloat16{DDP_BFLOAT16, "bfloat16", 16, 7};
inline constexpr Format int8{DDP_INT8, "int8", 8, 0};
inline constexpr Format uint8{DDP_UINT8, "uint8", 8, 0};
inline constexpr Format int32{DDP_INT32, "int32", 32, 0};
inline constexpr Format int64{DDP_INT64, "int64", 64, 0};

struct Problem {
    Format format;
    ddp_op op;
    std::vector<Elements> sources;
    std::vector<double> multipliers = {}; // the fused pass, unless empty
    double divisor = 0;                   // of a float average, unless 0
};

Elements expected_result(const Problem &problem);

#endif
