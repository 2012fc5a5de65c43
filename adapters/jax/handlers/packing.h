/* Reduces many small leaves on the host as if they were one array.
 *
 * A group would pack them too, but in private memory, which then goes through the library's ring.
 * Packing them straight into shared memory saves that copy, and a call for each leaf. */
#ifndef DDP_JAX_PACKING_H
#define DDP_JAX_PACKING_H

#include "call.h"

/* The packs do not show where leaves end, so the call's label must. */
ddp_status packing_allreduce(call *self, ddp_op op);

#endif
