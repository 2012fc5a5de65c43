/* What a kernel set provides, and the rules that make all sets agree bit for bit. */
#ifndef DDP_KERNELS_CPU_SET_H
#define DDP_KERNELS_CPU_SET_H

#include "kernels/transform.h"

/* The square of element i is added to lane i % STATS_LANES, whatever a set's vector width. */
enum { STATS_LANES = 16 };

typedef struct lane_stats {
    double squares[STATS_LANES];
    /* The bits of the largest magnitude as a double. As integers they order like the numbers, with
     * infinity and then NaN on top. */
    uint64_t max_abs_bits;
} lane_stats;

/* The one NaN that is ever stored: CPUs differ in which NaN an operation yields. */
#define FLOAT64_NAN UINT64_C(0x7ff8000000000000)
enum { FLOAT32_NAN = 0x7fc00000, FLOAT16_NAN = 0x7e00 };

/* An optimizer's pass over float32 or float64 values. With g the gradient times `factor`, plus
 * `decay` times the value, each value becomes shrink * value - step * direction. The direction is
 * g without moments, SGD's with the first alone, and Adam's with both. */
typedef struct update_run {
    bool is_float64;
    size_t count;
    const void *gradient;
    void *values, *first_moment, *second_moment;
    double factor, decay, shrink, step;
    double first_kept, first_new, second_kept, second_new; /* of a moment, and of g or its square */
    double of_gradient, of_first;                          /* in SGD's direction */
    double unbias, epsilon;                                /* of the second moment's root */
} update_run;

struct kernel_set {
    const char *name;
    bool (*is_supported)(void); /* null: on every CPU of the architecture */
    /* Reduces the leading elements that fill whole vectors, and returns their number; the scalar
     * reference does the rest. `lanes` is null unless the task is fused. Null: leaves everything.
     */
    size_t (*reduce_vectors)(const reduce_task *task, lane_stats *lanes);
    size_t (*transform_vectors)(const transform_task *task, lane_stats *lanes); /* likewise */
    void (*update)(const update_run *run);
    /* Of a cache line or more. Null: libc's. */
    void (*copy)(char *target, const char *source, size_t bytes);
};

/* This architecture's sets, from the slowest to the fastest, ended by one without a name. */
extern const kernel_set kernel_sets[];

size_t avx2_reduce(const reduce_task *task, lane_stats *lanes);
size_t avx512_reduce(const reduce_task *task, lane_stats *lanes);
size_t neon_reduce(const reduce_task *task, lane_stats *lanes);
size_t avx2_transform(const transform_task *task, lane_stats *lanes);
size_t avx512_transform(const transform_task *task, lane_stats *lanes);
size_t neon_transform(const transform_task *task, lane_stats *lanes);
void scalar_update(const update_run *run);
void avx2_update(const update_run *run);
void avx512_update(const update_run *run);
void neon_update(const update_run *run);
void avx2_copy(char *target, const char *source, size_t bytes);

/* These do the elements from `first` on. */
void scalar_reduce(const reduce_task *task, size_t first, lane_stats *lanes);
void scalar_transform(const transform_task *task, size_t first, lane_stats *lanes);

#endif
