/* The AVX-512 set. */
#include <immintrin.h>

enum { VECTOR_BYTES = 64, GROUP_VECTORS = 4 };

#include "kernels/cpu/update_loops.h"
#include "kernels/cpu/vector_loops.h"
#include "kernels/cpu/vector_transform.h"
#include "kernels/cpu/x86_64/stream_copy.h"

static inline floats widen_float16s(half_uint16s bits) { return _mm512_cvtph_ps((__m256i)bits); }

static inline half_uint16s round_to_float16s(floats values) {
    return (half_uint16s)_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
}

static inline uint32s widen_uint16s(half_uint16s values) {
    return (uint32s)_mm512_cvtepu16_epi32((__m256i)values);
}

static inline half_uint16s narrow_to_uint16s(uint32s values) {
    return (half_uint16s)_mm512_cvtepi32_epi16((__m512i)values);
}

static inline doubles widen_low_floats(floats values) {
    return _mm512_cvtps_pd(_mm512_castps512_ps256(values));
}

static inline doubles widen_high_floats(floats values) {
    return _mm512_cvtps_pd(_mm512_extractf32x8_ps(values, 1));
}

static inline floats replace_nans(floats values, floats replacement) {
    /* A digit for each class of value: 0 takes the replacement, 1 the value. NaNs are the last two.
     */
    return _mm512_fixupimm_ps(replacement, values, _mm512_set1_epi32(0x11111100), 0);
}

static inline uint32s max_uint32s(uint32s a, uint32s b) {
    return (uint32s)_mm512_max_epu32((__m512i)a, (__m512i)b);
}

static inline doubles add_exact_squares(doubles total, doubles values) {
    return _mm512_fmadd_pd(values, values, total);
}

static inline void stream_vector(float *aligned, vector values) {
    _mm512_stream_ps(aligned, (floats)values);
}

size_t avx512_reduce(const reduce_task *task, lane_stats *lanes) {
    return reduce_specialised(task, 0, lanes);
}

size_t avx512_transform(const transform_task *task, lane_stats *lanes) {
    if (is_worth_streaming(task)) return stream_copy(task, lanes);
    return transform_specialised(task, 0, lanes);
}

void avx512_update(const update_run *run) { update_specialised(run); }
