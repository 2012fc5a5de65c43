/* Decisions that the host and a device must make alike: this is compiled as C and as CUDA. On the
 * host they need the default floating-point mode. */
#ifndef DDP_KERNELS_RULES_H
#define DDP_KERNELS_RULES_H

#include <float.h>
#include <math.h>
#include <stdbool.h>

#include "ddp_abi.h"

#ifdef __CUDACC__
#define PORTABLE __host__ __device__ __forceinline__
#else
#define PORTABLE static inline
#endif

/* As in PyTorch, so that a norm of 0 divides nothing by zero. */
#define NORM_GUARD 1e-6

/* For finite statistics: turns a limit into the pass's operand. False if it would change nothing.
 */
PORTABLE bool rule_clip(ddp_clip kind, double sum_of_squares, double max_abs, double *limit) {
    if (kind == DDP_CLIP_VALUE) return max_abs > *limit;
    *limit /= (kind == DDP_CLIP_NORM_2 ? __builtin_sqrt(sum_of_squares) : max_abs) + NORM_GUARD;
    return *limit < 1;
}

typedef struct scaler_values {
    double scale;           /* a float32 value, as are the floor and a finite ceiling */
    ddp_scaler_state state; /* with no zero that stands for a default */
} scaler_values;

/* Below that, the reciprocal by which gradients are unscaled would overflow. */
PORTABLE bool is_scale(double value) { return value >= FLT_MIN && value <= FLT_MAX; }

PORTABLE bool rule_count_overflow(scaler_values *self) {
    ddp_scaler_state *state = &self->state;
    state->good_steps = 0;
    state->overflows += state->overflows < INT64_MAX;
    if (state->is_static || state->overflows < state->hysteresis) return true;
    /* One bad batch at the floor is only skipped. The second is traced, so its rank is known. */
    if (self->scale == state->min_scale && state->overflows > 1) return false;
    double lower = (float)(self->scale * state->backoff_factor);
    self->scale = lower > state->min_scale ? lower : state->min_scale;
    return true;
}

/* False if the scale is stuck at its floor. */
PORTABLE bool rule_count_step(scaler_values *self, bool not_finite) {
    if (not_finite) return rule_count_overflow(self);
    ddp_scaler_state *state = &self->state;
    state->overflows = 0;
    if (state->good_steps < state->growth_interval - 1) {
        state->good_steps++;
        return true;
    }
    state->good_steps = 0;
    double higher = (float)(self->scale * state->growth_factor);
    if (higher > state->max_scale) higher = state->max_scale;
    if (!state->is_static && is_scale(higher)) self->scale = higher;
    return true;
}

#endif
