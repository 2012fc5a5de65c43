/* A new communicator from the survivors of one that has failed. */
#ifndef DDP_COMM_SHRINK_H
#define DDP_COMM_SHRINK_H

#include "comm/types.h"

/* As ddp_comm_shrink, with a timeout above 0. */
ddp_status shrink_comm(ddp_comm *failed, int64_t progress, double timeout, ddp_comm **shrunk,
                       int32_t *furthest);

#endif
