/* Turns an optimizer's settings into the coefficients of its loop, and feeds that 16-bit or clamped
 * values in blocks that stay in the cache. */
#include "base/dtype.h"
#include "base/numbers.h"
#include "kernels/cpu/float_bits.h"
#include "kernels/optimizer.h"

enum { BLOCK = 1024 };

/* The library links no libm. */
static double power(double base, int64_t exponent) {
    double result = 1;
    for (; exponent > 0; exponent /= 2) {
        if (exponent % 2) result *= base;
        base *= base;
    }
    return result;
}

static update_run plan_run(const optimizer_task *task) {
    const ddp_optimizer *how = task->group;
    bool is_decoupled = how->kind == DDP_ADAMW;
    update_run run = {.is_float64 = task->dtype == DDP_FLOAT64,
                      .factor = task->treatment.factor,
                      .decay = is_decoupled ? 0 : how->weight_decay,
                      .shrink = is_decoupled ? 1 - how->learning_rate * how->weight_decay : 1,
                      .step = how->learning_rate};
    if (how->kind == DDP_SGD) {
        run.first_kept = how->momentum;
        run.first_new = task->starts_momentum ? 1 : 1 - how->dampening;
        run.of_gradient = how->nesterov ? 1 : 0;
        run.of_first = how->nesterov ? how->momentum : 1;
    } else {
        run.first_new = 1 - how->beta1;
        run.second_kept = how->beta2;
        run.second_new = 1 - how->beta2;
        run.step /= 1 - power(how->beta1, task->number);
        run.unbias = 1 / __builtin_sqrt(1 - power(how->beta2, task->number));
        run.epsilon = how->epsilon;
    }
    return run;
}

void kernels_follow_parameter(const kernel_set *kernels, ddp_dtype dtype, const void *parameter,
                              float *master, size_t count) {
    _Alignas(CACHE_LINE) uint16_t rounded[BLOCK];
    for (size_t first = 0; first < count; first += BLOCK) {
        size_t length = size_min(BLOCK, count - first);
        const uint16_t *given = (const uint16_t *)parameter + first;
        kernels_convert(kernels, DDP_FLOAT32, master + first, dtype, rounded, length, 1);
        if (memcmp(rounded, given, length * sizeof *given) == 0) continue;
        for (size_t i = 0; i < length; i++) {
            if (rounded[i] == given[i]) continue;
            master[first + i] =
                dtype == DDP_FLOAT16 ? float16_widen(given[i]) : bfloat16_widen(given[i]);
        }
    }
}

static void aim(update_run *run, const optimizer_task *task, size_t first, size_t count) {
    size_t at = first * (run->is_float64 ? sizeof(double) : sizeof(float));
    run->count = count;
    run->values = (char *)(task->master ? task->master : task->parameter) + at;
    if (optimizer_has_first_moment(task->group))
        run->first_moment = (char *)task->first_moment + at;
    if (optimizer_has_second_moment(task->group))
        run->second_moment = (char *)task->second_moment + at;
}

static void update_block(const kernel_set *kernels, const optimizer_task *task, update_run run,
                         size_t first, size_t count) {
    _Alignas(CACHE_LINE) union {
        float floats[BLOCK];
        double doubles[BLOCK];
    } treated;
    ddp_dtype wide = run.is_float64 ? DDP_FLOAT64 : DDP_FLOAT32;
    size_t at = first * dtype_size(task->dtype);
    kernels_convert(kernels, task->dtype, (const char *)task->gradient + at, wide, &treated, count,
                    run.factor);
    if (__builtin_isfinite(task->treatment.limit)) {
        kernels_transform(kernels, &(transform_task){.op = TRANSFORM_CLAMP,
                                                     .in_dtype = wide,
                                                     .out_dtype = wide,
                                                     .count = count,
                                                     .in = &treated,
                                                     .out = &treated,
                                                     .operand = task->treatment.limit});
    }
    char *parameter = (char *)task->parameter + at;
    if (task->master)
        kernels_follow_parameter(kernels, task->dtype, parameter, task->master + first, count);
    aim(&run, task, first, count);
    run.gradient = &treated;
    run.factor = 1;
    kernels->update(&run);
    if (task->master)
        kernels_convert(kernels, DDP_FLOAT32, run.values, task->dtype, parameter, count, 1);
}

/* Not inlined, so that its arithmetic stays between the changes of floating-point mode. */
__attribute__((noinline)) static void update_all(const kernel_set *kernels,
                                                 const optimizer_task *task) {
    update_run run = plan_run(task);
    if (task->master || __builtin_isfinite(task->treatment.limit)) {
        for (size_t first = 0; first < task->count; first += BLOCK)
            update_block(kernels, task, run, first, size_min(BLOCK, task->count - first));
    } else if (task->count > 0) {
        aim(&run, task, 0, task->count);
        run.gradient = task->gradient;
        kernels->update(&run);
    }
}

void kernels_update(const kernel_set *kernels, const optimizer_task *task) {
    float_mode saved = float_mode_set_default();
    update_all(kernels, task);
    float_mode_restore(saved);
}
