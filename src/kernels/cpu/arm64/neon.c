/* The NEON set, which every arm64 CPU runs. */
#include <arm_neon.h>

enum { VECTOR_BYTES = 16, GROUP_VECTORS = 8 };

#include "kernels/cpu/update_loops.h"
#include "kernels/cpu/vector_loops.h"
#include "kernels/cpu/vector_transform.h"

static inline floats widen_float16s(half_uint16s bits) {
    return vcvt_f32_f16(vreinterpret_f16_u16(bits));
}

static inline half_uint16s round_to_float16s(floats values) {
    return vreinterpret_u16_f16(vcvt_f16_f32(values));
}

static inline uint32s widen_uint16s(half_uint16s values) { return vmovl_u16(values); }

static inline half_uint16s narrow_to_uint16s(uint32s values) { return vmovn_u32(values); }

static inline doubles widen_low_floats(floats values) { return vcvt_f64_f32(vget_low_f32(values)); }

static inline doubles widen_high_floats(floats values) { return vcvt_high_f64_f32(values); }

static inline floats replace_nans(floats values, floats replacement) {
    return vbslq_f32(vceqq_f32(values, values), values, replacement);
}

static inline uint32s max_uint32s(uint32s a, uint32s b) { return vmaxq_u32(a, b); }

static inline doubles add_exact_squares(doubles total, doubles values) {
    return vfmaq_f64(total, values, values);
}

size_t neon_reduce(const reduce_task *task, lane_stats *lanes) {
    return reduce_specialised(task, 0, lanes);
}

size_t neon_transform(const transform_task *task, lane_stats *lanes) {
    return transform_specialised(task, 0, lanes);
}

void neon_update(const update_run *run) { update_specialised(run); }
