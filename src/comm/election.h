/* The survivors of a failure agree on who they are. */
#ifndef DDP_COMM_ELECTION_H
#define DDP_COMM_ELECTION_H

#include "comm/types.h"

typedef struct survivors {
    int32_t *ranks; /* ascending; the caller gives room for all */
    int32_t count;
    int32_t furthest; /* an index into those */
} survivors;

/* Once for a communicator. Every rank that gets DDP_OK gets the same survivors, and is among them.
 */
ddp_status election_hold(ddp_comm *comm, int64_t progress, double timeout, survivors *chosen);

#endif
