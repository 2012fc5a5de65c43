/* Communicators that are made from others. The arguments have been checked. */
#ifndef DDP_COMM_DERIVE_H
#define DDP_COMM_DERIVE_H

#include "comm/types.h"

ddp_status derive_split(ddp_comm *origin, int32_t colour, int32_t key, ddp_comm **derived);
ddp_status derive_subset(ddp_comm *origin, const int32_t *ranks, int32_t count, ddp_comm **derived);

#endif
