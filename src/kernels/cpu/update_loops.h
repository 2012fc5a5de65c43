/* The optimizers' loops. They are plain enough for the compiler to vectorise, so each kernel set
 * compiles this one text with its own instructions. */
#ifndef DDP_KERNELS_CPU_UPDATE_LOOPS_H
#define DDP_KERNELS_CPU_UPDATE_LOOPS_H

#include "kernels/cpu/specialise.h"

enum { STRIDE_BYTES = 2 * CACHE_LINE };

/* NOLINTBEGIN(bugprone-macro-parentheses): `real` is a type */
#define DEFINE_UPDATE_LOOP(name, real, root)                                                       \
    SPECIALISED void name(const update_run *run, size_t begin, size_t end, int moments,            \
                          bool adds_decay) {                                                       \
        const real *restrict gradients = run->gradient;                                            \
        real *restrict values = run->values;                                                       \
        real *restrict firsts = run->first_moment;                                                 \
        real *restrict seconds = run->second_moment;                                               \
        const real factor = (real)run->factor, decay = (real)run->decay;                           \
        const real shrink = (real)run->shrink, step = (real)run->step;                             \
        const real first_kept = (real)run->first_kept, first_new = (real)run->first_new;           \
        const real second_kept = (real)run->second_kept, second_new = (real)run->second_new;       \
        const real of_gradient = (real)run->of_gradient, of_first = (real)run->of_first;           \
        const real unbias = (real)run->unbias, epsilon = (real)run->epsilon;                       \
        _Pragma("omp simd") for (size_t i = begin; i < end; i++) {                                 \
            real value = values[i];                                                                \
            real gradient = gradients[i] * factor;                                                 \
            if (adds_decay) gradient += decay * value;                                             \
            real direction = gradient;                                                             \
            if (moments == 1) {                                                                    \
                real first = first_kept * firsts[i] + first_new * gradient;                        \
                firsts[i] = first;                                                                 \
                direction = of_gradient * gradient + of_first * first;                             \
            } else if (moments == 2) {                                                             \
                real first = firsts[i] + first_new * (gradient - firsts[i]);                       \
                real second = second_kept * seconds[i] + second_new * gradient * gradient;         \
                firsts[i] = first;                                                                 \
                seconds[i] = second;                                                               \
                direction = first / (root(second) * unbias + epsilon);                             \
            }                                                                                      \
            values[i] = value * shrink - step * direction;                                         \
        }                                                                                          \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

DEFINE_UPDATE_LOOP(update_floats, float, __builtin_sqrtf)
DEFINE_UPDATE_LOOP(update_doubles, double, __builtin_sqrt)

SPECIALISED void fetch_stride(const update_run *run, size_t offset, int moments) {
    UNROLLED
    for (size_t at = offset; at < offset + STRIDE_BYTES; at += CACHE_LINE) {
        fetch_ahead(run->gradient, at);
        claim_ahead(run->values, at);
        if (moments >= 1) fetch_ahead(run->first_moment, at);
        if (moments == 2) fetch_ahead(run->second_moment, at);
    }
}

SPECIALISED void update_as(const update_run *given, int moments, bool adds_decay) {
    const update_run run = *given; /* which no store can change */
    if (run.is_float64) {
        update_doubles(&run, 0, run.count, moments, adds_decay);
        return;
    }
    const size_t stride = STRIDE_BYTES / sizeof(float);
    size_t done = 0;
    for (; (run.count - done) * sizeof(float) >= STRIDE_BYTES + FETCH_DISTANCE; done += stride) {
        fetch_stride(&run, done * sizeof(float), moments);
        update_floats(&run, done, done + stride, moments, adds_decay);
    }
    update_floats(&run, done, run.count, moments, adds_decay);
}

/* No decay is no term at all, since 0 times an infinite parameter would be NaN. */
SPECIALISED void update_with(const update_run *run, int moments) {
    if (run->decay != 0) {
        update_as(run, moments, true);
    } else {
        update_as(run, moments, false);
    }
}

SPECIALISED void update_specialised(const update_run *run) {
    if (run->second_moment) {
        update_with(run, 2);
    } else if (run->first_moment) {
        update_with(run, 1);
    } else {
        update_with(run, 0);
    }
}

#endif
