/* What the nodes agree on before each start of a job's ranks. */
#ifndef DDP_CLI_ROSTER_H
#define DDP_CLI_ROSTER_H

#include <stdint.h>

#include "launch/launch.h"

enum { ROSTER_TEXT_CAPACITY = 36 };

typedef struct roster {
    int32_t generation; /* restarts so far */
    int32_t max_restarts;
    int32_t world_size;
    int32_t first_rank; /* of the node that gets this copy */
    int32_t port;       /* MASTER_PORT */
    char name[ROSTER_TEXT_CAPACITY];
    char token[ROSTER_TEXT_CAPACITY]; /* for a job whose user has set none */
} roster;

/* For this node's ranks alone, with a new name and token. */
roster roster_draw(const launch_plan *plan, int generation);

#endif
