/* What two ranks tell each other before their connections can carry active messages.
 *
 * An endpoint's first active message starts UCX's own greeting. UCX aborts the process if a peer
 * goes while part of that waits for a socket to open. An empty tagged message needs no greeting, so
 * ranks knock with those until both know that both ends are open. */
#ifndef DDP_LINK_UCX_KNOCK_H
#define DDP_LINK_UCX_KNOCK_H

#include "link/ucx/ucx_api.h"

typedef enum ucx_knock_kind {
    UCX_KNOCK_FIRST, /* on the first connection, which is open at the sender's end */
    UCX_KNOCK_SECOND,
    UCX_KNOCK_FAREWELL
} ucx_knock_kind;

typedef struct ucx_knock {
    uint32_t token; /* the receiver's */
    int32_t sender;
    ucx_knock_kind kind;
} ucx_knock;

uint64_t ucx_knock_to_tag(ucx_knock knock);

/* The oldest that has arrived, whose fields may hold anything. */
bool ucx_knock_take(ucx_worker *worker, ucx_knock *knock);

#endif
