/* The link to other hosts, of the kind that the ranks agree on while they join. */
#ifndef DDP_LINK_FAR_H
#define DDP_LINK_FAR_H

#include "control/join.h"
#include "link/link.h"
#include "link/shm/arena.h"

typedef struct far_link {
    const settings *config; /* the caller sets these two, and zeroes the rest */
    arena *arena;
    transport *link;   /* NULL unless the job spans hosts. The caller destroys it. */
    bool may_use_rdma; /* this host has a port, and the choice is left to libddp */
    bool is_ucx;
    char address[NETWORK_ADDRESS_CAPACITY];
} far_link;

network_opener far_link_opener(far_link *self);

/* After the join, and before any other use. */
ddp_status far_link_set_job(const far_link *self, const job *joined);

#endif
