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

struct kernel_set {
    const char *name;
    bool (*is_supported)(void); /* null: on every CPU of the architecture */
    /* Reduces the leading elements that fill whole vectors, and returns their number; the scalar
     * reference does the rest. `lanes` is null unless the task is fused. Null: leaves everything.
     */
    size_t (*reduce_vectors)(const reduce_task *task, lane_stats *lanes);
    size_t (*transform_vectors)(const transform_task *task, lane_stats *lanes); /* likewise */
};

/* This architecture's sets, from the slowest to the fastest, ended by one without a name. */
extern const kernel_set kernel_sets[];

size_t avx2_reduce(const reduce_task *task, lane_stats *lanes);
size_t avx512_reduce(const reduce_task *task, lane_stats *lanes);
size_t neon_reduce(const reduce_task *task, lane_stats *lanes);
size_t avx2_transform(const transform_task *task, lane_stats *lanes);
size_t avx512_transform(const transform_task *task, lane_stats *lanes);
size_t neon_transform(const transform_task *task, lane_stats *lanes);

/* These do the elements from `first` on. */
void scalar_reduce(const reduce_task *task, size_t first, lane_stats *lanes);
void scalar_transform(const transform_task *task, size_t first, lane_stats *lanes);

#endif
