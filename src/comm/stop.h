/* A request to stop, which any rank makes and all ranks learn of in one exchange. */
#ifndef DDP_COMM_STOP_H
#define DDP_COMM_STOP_H

#include "comm/types.h"

_Static_assert(ATOMIC_BOOL_LOCK_FREE == 2, "a signal handler may make the request");

static inline void stop_request(ddp_comm *comm) { atomic_store(&comm->is_stop_requested, true); }

/* For an exchange to carry. One that ends without a result makes the request again. */
static inline bool stop_take_request(ddp_comm *comm) {
    return atomic_exchange(&comm->is_stop_requested, false);
}

/* Collective. Gives the first rank that has made a request, or -1. */
ddp_status stop_agree(ddp_comm *comm, int32_t *requester);

#endif
