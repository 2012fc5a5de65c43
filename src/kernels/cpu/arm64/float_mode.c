/* The floating-point mode is in FPCR. Writing it is slow, so it is written only if it differs. */
#include "kernels/reduce.h"

/* No traps, round to nearest, no flush-to-zero, IEEE float16. */
enum { DEFAULT_MODE = 0 };

static void write_mode(float_mode mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}

float_mode float_mode_set_default(void) {
    float_mode saved;
    __asm__ volatile("mrs %0, fpcr" : "=r"(saved));
    if (saved != DEFAULT_MODE) write_mode(DEFAULT_MODE);
    return saved;
}

void float_mode_restore(float_mode saved) {
    if (saved != DEFAULT_MODE) write_mode(saved);
}
