#include "train/scaler.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>

#include "base/status.h"
#include "base/text.h"
#include "kernels/reduce.h"

void scaler_fill_defaults(ddp_scaler_state *state) {
    if (state->growth_factor == 0) state->growth_factor = 2;
    if (state->backoff_factor == 0) state->backoff_factor = 0.5;
    if (state->min_scale == 0) state->min_scale = FLT_MIN;
    if (state->max_scale == 0) state->max_scale = INFINITY;
    if (state->growth_interval == 0) state->growth_interval = 2000;
    if (state->hysteresis == 0) state->hysteresis = 1;
}

/* In both, the volatiles keep the arithmetic between the changes of mode. */

static double rounded_to_float(double value) {
    float_mode callers = float_mode_set_default();
    volatile double operand = value;
    volatile float rounded = (float)operand;
    float_mode_restore(callers);
    return rounded;
}

double scaler_unscale(const scaler_values *self, double factor) {
    float_mode callers = float_mode_set_default();
    volatile double operand = factor;
    volatile double quotient = operand / self->scale;
    float_mode_restore(callers);
    return quotient;
}

static ddp_status check(const scaler_values *wanted, const char *function) {
    static const char a_scale[] = "a finite float32 value above 0, from 2^-126 up";
    const ddp_scaler_state *state = &wanted->state;
    double scale = wanted->scale;
    const struct {
        const char *field;
        double value;
        bool holds;
        const char *rule;
    } rules[] = {
        {"scale", scale, is_scale(scale), a_scale},
        {"growth_factor", state->growth_factor,
         state->growth_factor > 1 && isfinite(state->growth_factor), "finite and above 1"},
        {"backoff_factor", state->backoff_factor,
         state->backoff_factor > 0 && state->backoff_factor < 1, "between 0 and 1"},
        {"min_scale", state->min_scale, is_scale(state->min_scale), a_scale},
        {"max_scale", state->max_scale, state->max_scale >= state->min_scale, "min_scale or more"},
        {"growth_interval", (double)state->growth_interval, state->growth_interval > 0,
         "1 or more"},
        {"good_steps", (double)state->good_steps, state->good_steps >= 0, "0 or more"},
        {"overflows", (double)state->overflows, state->overflows >= 0, "0 or more"},
        {"hysteresis", state->hysteresis, state->hysteresis > 0, "1 or more"},
        {"is_static", state->is_static, state->is_static == 0 || state->is_static == 1, "0 or 1"},
        {"scale", scale, scale >= state->min_scale && scale <= state->max_scale,
         "from min_scale to max_scale"},
    };
    for (size_t i = 0; i < sizeof rules / sizeof *rules; i++) {
        if (rules[i].holds) continue;
        return status_fail(DDP_ERROR_ARGUMENT, "%s: %s is %.9g. It must be %s.", function,
                           rules[i].field, rules[i].value, rules[i].rule);
    }
    return DDP_OK;
}

static void round_if_scale(double *value) {
    if (is_scale(*value)) *value = rounded_to_float(*value);
}

ddp_status scaler_assign(scaler_values *self, scaler_values wanted, const char *function) {
    round_if_scale(&wanted.scale);
    round_if_scale(&wanted.state.min_scale);
    round_if_scale(&wanted.state.max_scale);
    ddp_status status = check(&wanted, function);
    if (status == DDP_OK) *self = wanted;
    return status;
}

ddp_status scaler_report_stuck(const scaler_values *self, const ddp_statistics *statistics) {
    char name[sizeof statistics->name];
    char origin[sizeof name + 96] = "";
    text_copy_printable(name, sizeof name, statistics->name);
    if (statistics->tensor >= 0) {
        text_append(origin, sizeof origin, " The first is tensor %" PRId32 " (\"%s\")",
                    statistics->tensor, name);
        if (statistics->rank >= 0)
            text_append(origin, sizeof origin, ", from rank %" PRId32, statistics->rank);
        text_append(origin, sizeof origin, ".");
    }
    return status_fail(
        DDP_ERROR_NOT_FINITE,
        "The loss scale is stuck at its floor of %.9g, and gradients were not finite in %" PRId64
        " steps in a row.%s Look for NaN in the data or the loss, or lower the learning rate.",
        self->scale, self->state.overflows, origin);
}

/* Not inlined, so that its arithmetic stays between the changes of floating-point mode. */
__attribute__((noinline)) static bool count_step(scaler_values *self, bool not_finite) {
    return rule_count_step(self, not_finite);
}

ddp_status scaler_update(scaler_values *self, const ddp_statistics *statistics) {
    float_mode callers = float_mode_set_default();
    bool is_stuck = !count_step(self, statistics->not_finite != 0);
    float_mode_restore(callers);
    return is_stuck ? scaler_report_stuck(self, statistics) : DDP_OK;
}
