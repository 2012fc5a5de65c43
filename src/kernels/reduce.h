/* Element-wise reduction of several buffers into several others, in one pass.
 *
 * Every kernel set gives the scalar reference's bits, statistics included, and an element's result
 * does not depend on its position or on any alignment. */
#ifndef DDP_KERNELS_REDUCE_H
#define DDP_KERNELS_REDUCE_H

#include <stdbool.h>

#include "ddp_abi.h"

typedef struct kernel_set kernel_set;

/* Of values as they were stored. The numbers mean nothing once not_finite is set. */
typedef struct reduce_stats {
    double sum_of_squares;
    double max_abs;
    bool not_finite;
} reduce_stats;

typedef struct reduce_task {
    ddp_dtype dtype;
    ddp_op op;
    size_t count;
    int source_count;           /* at least 1 */
    int target_count;           /* at least 1 */
    const void *const *sources; /* combined from first to last */
    void *const *targets;       /* each gets the result; each is a source, or overlaps none */
    /* For DDP_AVG of a float type: what the sum is divided by, first rounded to the accumulator's
     * type. 0 means source_count. */
    double divisor;
    /* The fused pass, for DDP_SUM of a float type; both or neither. Source i is multiplied by
     * multipliers[i], first rounded to the accumulator's type. The result's statistics are added
     * to *stats. */
    const double *multipliers;
    reduce_stats *stats;
} reduce_task;

/* Finds a set by name; "auto" is the fastest that this CPU runs. Any other that it cannot run gives
 * DDP_ERROR_SETTING, with a message about LIBDDP_KERNELS. */
ddp_status kernels_select(const char *name, const kernel_set **kernels);
const char *kernels_name(const kernel_set *kernels);

/* The names that this CPU can run, separated by spaces. Lives for ever. */
const char *kernels_available(void);

/* Runs in the default floating-point mode, whatever the thread's is. */
void kernels_reduce(const kernel_set *kernels, const reduce_task *task);

/* As memcpy. */
void kernels_copy(const kernel_set *kernels, void *target, const void *source, size_t bytes);

/* For other arithmetic that must give the same bits on every rank: sets the default mode (round to
 * nearest, subnormals kept, no traps) and returns the thread's own, to be restored. */
typedef uint64_t float_mode;
float_mode float_mode_set_default(void);
void float_mode_restore(float_mode saved);

#endif
