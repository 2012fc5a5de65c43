/* The AVX2 set, which also needs F16C and FMA. */
#include <immintrin.h>

enum { VECTOR_BYTES = 32, GROUP_VECTORS = 4 };

#include "kernels/cpu/update_loops.h"
#include "kernels/cpu/vector_loops.h"
#include "kernels/cpu/vector_transform.h"
#include "kernels/cpu/x86_64/stream_copy.h"

static inline floats widen_float16s(half_uint16s bits) { return _mm256_cvtph_ps((__m128i)bits); }

static inline half_uint16s round_to_float16s(floats values) {
    return (half_uint16s)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
}

static inline uint32s widen_uint16s(half_uint16s values) {
    return (uint32s)_mm256_cvtepu16_epi32((__m128i)values);
}

static inline half_uint16s narrow_to_uint16s(uint32s values) {
    return (half_uint16s)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)values),
                                          _mm256_extracti128_si256((__m256i)values, 1));
}

static inline doubles widen_low_floats(floats values) {
    return _mm256_cvtps_pd(_mm256_castps256_ps128(values));
}

static inline doubles widen_high_floats(floats values) {
    return _mm256_cvtps_pd(_mm256_extractf128_ps(values, 1));
}

static inline floats replace_nans(floats values, floats replacement) {
    return _mm256_blendv_ps(values, replacement, _mm256_cmp_ps(values, values, _CMP_UNORD_Q));
}

static inline uint32s max_uint32s(uint32s a, uint32s b) {
    return (uint32s)_mm256_max_epu32((__m256i)a, (__m256i)b);
}

static inline doubles add_exact_squares(doubles total, doubles values) {
    return _mm256_fmadd_pd(values, values, total);
}

static inline void stream_vector(float *aligned, vector values) {
    _mm256_stream_ps(aligned, (floats)values);
}

size_t avx2_reduce(const reduce_task *task, lane_stats *lanes) {
    return reduce_specialised(task, 0, lanes);
}

size_t avx2_transform(const transform_task *task, lane_stats *lanes) {
    if (is_worth_streaming(task)) return stream_copy(task, lanes);
    return transform_specialised(task, 0, lanes);
}

void avx2_update(const update_run *run) { update_specialised(run); }

/* Up to a fifth faster than libc's, which does not ask for its lines ahead, and than one of 64
 * bytes at a time. */
void avx2_copy(char *target, const char *source, size_t bytes) {
    memcpy(target, source, CACHE_LINE);
    for (size_t at = -(uintptr_t)target % CACHE_LINE; bytes - at >= CACHE_LINE; at += CACHE_LINE) {
        if (bytes - at > FETCH_DISTANCE) {
            claim_ahead(target, at);
            fetch_ahead(source, at);
        }
        const __m256i_u *from = (const __m256i_u *)(source + at);
        _mm256_store_si256((__m256i *)(target + at), _mm256_loadu_si256(from));
        _mm256_store_si256((__m256i *)(target + at) + 1, _mm256_loadu_si256(from + 1));
    }
    memcpy(target + bytes - CACHE_LINE, source + bytes - CACHE_LINE, CACHE_LINE);
}
