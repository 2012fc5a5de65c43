/* What a library provides to be timed. Each links harness.c with its own definitions of the
 * contender_* functions, so that all are placed, fed, timed and checked alike. */
#ifndef DDP_BENCH_CONTENDER_H
#define DDP_BENCH_CONTENDER_H

#include <stdbool.h>
#include <stddef.h>

enum { MOST_RANKS = 8, MOST_TENSORS = 4096, ROOT = 0 };

/* Up to REDUCE they are in place. From ALLGATHERV on, ranks have blocks of unequal size. */
typedef enum collective {
    BARRIER,
    ALLREDUCE,
    BROADCAST,
    REDUCE,
    ALLGATHER,
    REDUCE_SCATTER,
    GATHER,
    SCATTER,
    ALLTOALL,
    ALLGATHERV,
    REDUCE_SCATTERV,
    GATHERV,
    SCATTERV,
    ALLTOALLV
} collective;

typedef struct collective_call {
    collective kind;
    const char *name;
    bool sums, is_bfloat16;
    size_t width; /* of an element */
    /* What this rank sends to each rank and gets from it, in blocks that follow each other. */
    size_t in_counts[MOST_RANKS], out_counts[MOST_RANKS];
    size_t in_bytes, out_bytes; /* in place, only the second counts */
    char *in, *out;
    /* In place of `in` and `out`, for an allreduce of gradient buckets. */
    size_t tensor_count;
    struct {
        char *data;
        size_t count;
    } tensors[MOST_TENSORS];
} collective_call;

void contender_open(const char *variant);
/* Gives the call its memory, or says on every rank why it cannot be made. Not timed. */
const char *contender_prepare(collective_call *call);
void contender_run(const collective_call *call);
void contender_release(collective_call *call);
void contender_close(void);

/* For contender_prepare: one piece of memory that holds both buffers. */
size_t call_bytes(const collective_call *call);
void call_place(collective_call *call, void *memory);
void call_allocate_private(collective_call *call);
void call_free_private(collective_call *call);

#endif
