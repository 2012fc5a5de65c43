/* Communicators that are made from others. The arguments have been checked. */
#ifndef DDP_COMM_DERIVE_H
#define DDP_COMM_DERIVE_H

#include "comm/types.h"

ddp_status derive_split(ddp_comm *origin, int32_t colour, int32_t key, ddp_comm **derived);
ddp_status derive_subset(ddp_comm *origin, const int32_t *ranks, int32_t count, ddp_comm **derived);

/* For the ranks that an election chose. `*made` starts as NULL, and may be set after a failure too:
 * the communicator is then poisoned, and can be shrunk in turn. */
ddp_status derive_survivors(ddp_comm *failed, const int32_t *ranks, int32_t count, double timeout,
                            ddp_comm **made);

#endif
