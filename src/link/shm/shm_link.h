/* The link to the ranks of this host, this one included. */
#ifndef DDP_LINK_SHM_SHM_LINK_H
#define DDP_LINK_SHM_SHM_LINK_H

#include "link/link.h"
#include "link/shm/neighbours.h"

/* The arguments must outlive the link. */
ddp_status shm_link_create(const job *joined, arena *own, neighbours *others, transport **created);

#endif
