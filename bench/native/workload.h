/* The data of a collective, and the check of its result. */
#ifndef DDP_BENCH_WORKLOAD_H
#define DDP_BENCH_WORKLOAD_H

#include "contender.h"

/* `bytes` is the larger of a rank's two buffers, had all blocks the same size. */
void workload_describe(collective_call *call, const char *name, const char *dtype, size_t bytes);

/* Each `turn` has other values, so that an earlier result cannot pass. */
void workload_write(const collective_call *call, size_t turn);
bool workload_is_right(const collective_call *call, size_t turn);

#endif
