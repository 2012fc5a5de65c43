/* Turns a task's dtype and op into constants, so that one generic loop compiles to a tight loop for
 * each pair. The including file defines that loop as reduce_as, and calls reduce_specialised. */
#ifndef DDP_KERNELS_CPU_SPECIALISE_H
#define DDP_KERNELS_CPU_SPECIALISE_H

#include "base/numbers.h"
#include "kernels/cpu/set.h"

/* Marks a function whose decisions on `kind` vanish once it is inlined. An unoptimised build would
 * only multiply them. */
#ifdef __OPTIMIZE__
#define SPECIALISED static inline __attribute__((always_inline))
#else
#define SPECIALISED static inline
#endif

/* An array stays in registers only if every loop over it is unrolled. Unrolling the loops around
 * those gains nothing and triples the code. */
#define UNROLLED _Pragma("GCC unroll 8")
#define NOT_UNROLLED _Pragma("GCC unroll 1")

enum { FETCH_DISTANCE = 2048 };

/* The CPU's own prefetchers stop at each 4 KiB, which costs a pass over cold memory a sixth of its
 * time. Asking beyond the end of an array harms nothing. */
SPECIALISED void fetch_ahead(const void *array, size_t offset) {
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): a pointer may not leave its array */
    __builtin_prefetch((const void *)((uintptr_t)array + offset + FETCH_DISTANCE));
}

/* A line that another CPU has written otherwise crosses twice: to be read, and then to be owned.
 * That takes four times as long. The array must reach that far, as the next may be that CPU's. */
SPECIALISED void claim_ahead(const void *array, size_t offset) {
    __builtin_prefetch((const char *)array + offset + FETCH_DISTANCE, 1);
}

typedef struct task_kind {
    ddp_dtype dtype;
    ddp_op op;
    bool fused;
} task_kind;

/* Reduces elements from `first` on, and returns the index of the first one left. */
SPECIALISED size_t reduce_as(task_kind kind, const reduce_task *task, size_t first,
                             lane_stats *lanes);

SPECIALISED bool is_float(ddp_dtype dtype) {
    return dtype == DDP_FLOAT32 || dtype == DDP_FLOAT64 || dtype == DDP_FLOAT16 ||
           dtype == DDP_BFLOAT16;
}

/* A logical op turns each element into 0 or 1, and then is the bitwise one. */
SPECIALISED bool is_logical(ddp_op op) {
    return op == DDP_LOGICAL_AND || op == DDP_LOGICAL_OR || op == DDP_LOGICAL_XOR;
}

SPECIALISED double float_divisor(const reduce_task *task) {
    return task->divisor != 0 ? task->divisor : task->source_count;
}

SPECIALISED size_t reduce_bits(ddp_dtype dtype, const reduce_task *task, size_t first) {
    switch (task->op) {
    case DDP_BIT_AND:
        return reduce_as((task_kind){dtype, DDP_BIT_AND, false}, task, first, NULL);
    case DDP_BIT_OR:
        return reduce_as((task_kind){dtype, DDP_BIT_OR, false}, task, first, NULL);
    case DDP_BIT_XOR:
        return reduce_as((task_kind){dtype, DDP_BIT_XOR, false}, task, first, NULL);
    case DDP_LOGICAL_AND:
        return reduce_as((task_kind){dtype, DDP_LOGICAL_AND, false}, task, first, NULL);
    case DDP_LOGICAL_OR:
        return reduce_as((task_kind){dtype, DDP_LOGICAL_OR, false}, task, first, NULL);
    default:
        return reduce_as((task_kind){dtype, DDP_LOGICAL_XOR, false}, task, first, NULL);
    }
}

SPECIALISED size_t reduce_dtype(ddp_dtype dtype, const reduce_task *task, size_t first,
                                lane_stats *lanes) {
    ddp_op op = task->op;
    if (is_float(dtype) && lanes)
        return reduce_as((task_kind){dtype, DDP_SUM, true}, task, first, lanes);
    if (op == DDP_SUM) return reduce_as((task_kind){dtype, DDP_SUM, false}, task, first, NULL);
    if (op == DDP_AVG) return reduce_as((task_kind){dtype, DDP_AVG, false}, task, first, NULL);
    if (op == DDP_PROD) return reduce_as((task_kind){dtype, DDP_PROD, false}, task, first, NULL);
    if (op == DDP_MIN) return reduce_as((task_kind){dtype, DDP_MIN, false}, task, first, NULL);
    if (!is_float(dtype) && op != DDP_MAX) return reduce_bits(dtype, task, first);
    return reduce_as((task_kind){dtype, DDP_MAX, false}, task, first, NULL);
}

/* A function for each dtype, since compilers are slow over one that holds every loop. */

static size_t reduce_float32(const reduce_task *task, size_t first, lane_stats *lanes) {
    return reduce_dtype(DDP_FLOAT32, task, first, lanes);
}

static size_t reduce_float64(const reduce_task *task, size_t first, lane_stats *lanes) {
    return reduce_dtype(DDP_FLOAT64, task, first, lanes);
}

static size_t reduce_float16(const reduce_task *task, size_t first, lane_stats *lanes) {
    return reduce_dtype(DDP_FLOAT16, task, first, lanes);
}

static size_t reduce_bfloat16(const reduce_task *task, size_t first, lane_stats *lanes) {
    return reduce_dtype(DDP_BFLOAT16, task, first, lanes);
}

static size_t reduce_int8(const reduce_task *task, size_t first, lane_stats *lanes) {
    return reduce_dtype(DDP_INT8, task, first, lanes);
}

static size_t reduce_uint8(const reduce_task *task, size_t first, lane_stats *lanes) {
    return reduce_dtype(DDP_UINT8, task, first, lanes);
}

static size_t reduce_int32(const reduce_task *task, size_t first, lane_stats *lanes) {
    return reduce_dtype(DDP_INT32, task, first, lanes);
}

static size_t reduce_int64(const reduce_task *task, size_t first, lane_stats *lanes) {
    return reduce_dtype(DDP_INT64, task, first, lanes);
}

static inline size_t reduce_specialised(const reduce_task *task, size_t first, lane_stats *lanes) {
    static size_t (*const by_dtype[])(const reduce_task *, size_t, lane_stats *) = {
        [DDP_FLOAT32] = reduce_float32, [DDP_FLOAT64] = reduce_float64,
        [DDP_FLOAT16] = reduce_float16, [DDP_BFLOAT16] = reduce_bfloat16,
        [DDP_INT8] = reduce_int8,       [DDP_UINT8] = reduce_uint8,
        [DDP_INT32] = reduce_int32,     [DDP_INT64] = reduce_int64,
    };
    return by_dtype[task->dtype](task, first, lanes);
}

#endif
