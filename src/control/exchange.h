/* The two sides of a join. Each fills `members`, whose own entry is already set. The caller
 * closes the descriptors there that it has no use for. wire.h shows the conversation. */
#ifndef DDP_CONTROL_EXCHANGE_H
#define DDP_CONTROL_EXCHANGE_H

#include "control/meeting.h"

typedef struct exchange {
    const meeting *plan;
    waiter *wait;
    int memory_fd;
    const network_opener *opener;
    job_member *members;
    uint64_t *ticket; /* gets the random number that names this join on all ranks */
} exchange;

ddp_status exchange_as_root(const exchange *task);
ddp_status exchange_as_member(const exchange *task);

#endif
