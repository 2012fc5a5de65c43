/* What two ranks tell each other before their connections can carry active messages.
 *
 * An endpoint's first active message starts UCX's own greeting. UCX aborts the process if a peer
 * goes while part of that waits for a socket to open. An empty tagged message needs no greeting, so
 * ranks hail each other with those until both know that both ends are open. */
#ifndef DDP_LINK_UCX_HAIL_H
#define DDP_LINK_UCX_HAIL_H

#include "link/ucx/ucx_api.h"

typedef enum ucx_hail_kind {
    UCX_HAIL_FIRST, /* on the first connection, which is open at the sender's end */
    UCX_HAIL_SECOND,
    UCX_HAIL_FAREWELL
} ucx_hail_kind;

typedef struct ucx_hail {
    uint32_t token; /* the receiver's */
    int32_t sender;
    ucx_hail_kind kind;
} ucx_hail;

uint64_t ucx_hail_to_tag(ucx_hail hail);

/* The oldest that has arrived, whose fields may hold anything. */
bool ucx_hail_take(ucx_worker *worker, ucx_hail *hail);

#endif
