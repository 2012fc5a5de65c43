#ifndef DDP_BENCH_DISTANCE_H
#define DDP_BENCH_DISTANCE_H

#include <stdatomic.h>

static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
}

/* Nanoseconds that a cache line takes between the CPUs of two pinned ranks. A hypervisor changes
 * that whenever it moves a virtual CPU, and every contender's time with it. Both ranks call this,
 * with the same shared word, which starts at zero. */
double measure_distance(atomic_ulong *ball, int rank);

#endif
