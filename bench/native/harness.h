/* Times float32 collectives on two ranks. Each contender links harness.c and a workload with its
 * own definitions of the contender_* functions, so all are pinned, started and timed alike. */
#ifndef DDP_BENCH_HARNESS_H
#define DDP_BENCH_HARNESS_H

#include <stddef.h>

enum { RANKS = 2, MOST_PARTS = 4096 };

/* The buffer: one part, or the tensors of a bucket set. */
typedef struct buffer_parts {
    size_t part_count;
    struct {
        float *data;
        size_t count;
    } parts[MOST_PARTS];
} buffer_parts;

void contender_open(const char *variant, int rank);
void contender_allocate(size_t count, buffer_parts *buffer);
void contender_allreduce(const buffer_parts *buffer);
void contender_free(const buffer_parts *buffer);
void contender_close(void);

/* From ALLGATHERV on, ranks have blocks of unequal size. */
typedef enum collective {
    BROADCAST,
    ALLREDUCE,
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

/* The root is rank 0 and the op a sum. Only a broadcast is in place, in `out`. */
typedef struct collective_call {
    collective kind;
    float *in, *out;
    /* What this rank sends to each rank and gets from it, in blocks that follow each other. */
    size_t in_counts[RANKS], out_counts[RANKS];
} collective_call;

/* Only workload_collectives.c needs it. */
void contender_collective(const collective_call *call);

void workload_create(const char *name, int own_rank);
void workload_rewrite(size_t call);
void workload_run(void);
void workload_check(size_t call);
void workload_destroy(void);

_Noreturn void harness_fail(const char *message);

/* Spins until the other rank has called it as often. */
void harness_meet(void);

/* Both ranks get the same memory from their nth call. */
void *harness_map_shared(size_t bytes);

/* For free(). */
float *harness_allocate_private(size_t count);

void harness_set_one_part(buffer_parts *buffer, float *data, size_t count);

#endif
