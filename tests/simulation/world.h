/* Hundreds of ranks in one thread, each with the library's own post office and engine. It is in C
 * because their headers are. */
#ifndef DDP_TESTS_SIMULATION_WORLD_H
#define DDP_TESTS_SIMULATION_WORLD_H

#include <stdbool.h>

#include "ddp_abi.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct world world;

typedef struct world_call {
    const char *kind; /* such as "allreduce" */
    ddp_dtype dtype;
    ddp_op op;
    int root;
    size_t count;
    const void *in;
    void *out;
} world_call;

/* What one rank has sent to other hosts. */
typedef struct far_traffic {
    size_t packets, bytes; /* without heads */
    int peers;
} far_traffic;

/* `algorithm` is a value of LIBDDP_ALGORITHM, or "relays" for bandwidth with those on any number of
 * hosts. A seed of 0 runs in steps: all ranks work until they
 * are blocked, and then all packets arrive. Any other picks ranks and packets at random. */
world *world_create(const int *host_of, int size, const char *algorithm, uint64_t seed);
void world_destroy(world *self);

void world_submit(world *self, int rank, const world_call *call);

/* Runs all calls. Returns the number of deliveries, or -1 after a deadlock or a failure. */
int world_run(world *self);

/* The message of a rank that has failed, or an empty one. */
const char *world_failure(const world *self, int rank);

far_traffic world_traffic(const world *self, int rank);

#ifdef __cplusplus
}
#endif

#endif
