/* The fused pass's statistics, held in registers while a loop runs. */
#ifndef DDP_KERNELS_CPU_VECTOR_STATS_H
#define DDP_KERNELS_CPU_VECTOR_STATS_H

#include "kernels/cpu/float_bits.h"
#include "kernels/cpu/vector_arithmetic.h"

enum {
    FLOATS_PER_VECTOR = VECTOR_BYTES / sizeof(float),
    DOUBLES_PER_VECTOR = VECTOR_BYTES / sizeof(double),
    SQUARE_VECTORS = STATS_LANES / DOUBLES_PER_VECTOR,
};

typedef struct vector_stats {
    doubles squares[SQUARE_VECTORS];
    vector max_abs_bits; /* of accumulators */
} vector_stats;

SPECIALISED void resume_stats(vector_stats *stats, const lane_stats *lanes) {
    UNROLLED
    for (size_t i = 0; i < SQUARE_VECTORS; i++)
        memcpy(&stats->squares[i], &lanes->squares[i * DOUBLES_PER_VECTOR], sizeof(doubles));
    stats->max_abs_bits = (vector){0};
}

/* `position` counts vectors from an element of lane 0. */
SPECIALISED void record_vector(task_kind kind, vector_stats *stats, size_t position,
                               vector result) {
    if (kind.dtype == DDP_FLOAT64) {
        stats->squares[position % SQUARE_VECTORS] += (doubles)result * (doubles)result;
        stats->max_abs_bits = extreme(DDP_INT64, DDP_MAX, stats->max_abs_bits, result & INT64_MAX);
        return;
    }
    floats stored = (floats)result;
    if (kind.dtype == DDP_FLOAT16) stored = widen_float16s(round_to_float16s(stored));
    doubles *squares = &stats->squares[2 * position % SQUARE_VECTORS];
    squares[0] = add_exact_squares(squares[0], widen_low_floats(stored));
    squares[1] = add_exact_squares(squares[1], widen_high_floats(stored));
    stats->max_abs_bits =
        (vector)max_uint32s((uint32s)stats->max_abs_bits, (uint32s)stored & INT32_MAX);
}

SPECIALISED void suspend_stats(task_kind kind, const vector_stats *stats, lane_stats *lanes) {
    UNROLLED
    for (size_t i = 0; i < SQUARE_VECTORS; i++)
        memcpy(&lanes->squares[i * DOUBLES_PER_VECTOR], &stats->squares[i], sizeof(doubles));
    vector candidates = stats->max_abs_bits;
    uint64_t largest = 0;
    for (size_t i = 0; i < vector_elements(kind); i++) {
        uint64_t bits = kind.dtype == DDP_FLOAT64 ? candidates[i] : ((uint32s)candidates)[i];
        if (bits > largest) largest = bits;
    }
    if (kind.dtype != DDP_FLOAT64) largest = double_to_bits(float_from_bits((uint32_t)largest));
    if (largest > lanes->max_abs_bits) lanes->max_abs_bits = largest;
}

#endif
