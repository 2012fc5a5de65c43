/* Times an in-place float32 sum allreduce on two ranks. Each contender links harness.c with its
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

_Noreturn void harness_fail(const char *message);

/* Spins until the other rank has called it as often. */
void harness_meet(void);

/* Both ranks get the same memory from their nth call. */
void *harness_map_shared(size_t bytes);

/* For free(). */
float *harness_allocate_private(size_t count);

void harness_set_one_part(buffer_parts *buffer, float *data, size_t count);

#endif
