/* The floating-point mode is in MXCSR. Writing it is slow, so it is written only if it differs. */
#include <xmmintrin.h>

#include "kernels/reduce.h"

/* Every trap masked, round to nearest, neither flush-to-zero nor denormals-are-zero. */
enum { DEFAULT_MODE = _MM_MASK_MASK };

static bool is_default(float_mode mode) { return (mode & ~_MM_EXCEPT_MASK) == DEFAULT_MODE; }

float_mode float_mode_set_default(void) {
    float_mode saved = _mm_getcsr();
    if (!is_default(saved)) _mm_setcsr(DEFAULT_MODE);
    return saved;
}

void float_mode_restore(float_mode saved) {
    if (!is_default(saved)) _mm_setcsr((unsigned)saved);
}
