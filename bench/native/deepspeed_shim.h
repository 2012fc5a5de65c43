/* DeepSpeed's shared-memory allreduce, callable from C: it is timed without Python's cost. */
#ifndef DDP_BENCH_DEEPSPEED_SHIM_H
#define DDP_BENCH_DEEPSPEED_SHIM_H

#include <stdbool.h>
#include <stddef.h>

/* Creates the shared memory "deepspeed_allreduce_buffer_UID_JOB_0_RANK", and never removes it. */
void deepspeed_open(int ranks, int rank, const char *job);
void deepspeed_choose(void *data, size_t count, bool is_bfloat16);
void deepspeed_allreduce(void);

#endif
