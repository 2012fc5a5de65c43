/* The link between hosts over the kernel's TCP sockets. It needs no other library. */
#ifndef DDP_LINK_TCP_TCP_LINK_H
#define DDP_LINK_TCP_TCP_LINK_H

#include "control/join.h"
#include "link/link.h"
#include "link/shm/arena.h"

/* The arena must outlive the link, which rings its doorbell. */
ddp_status tcp_link_create(const settings *config, const network_choice *network, arena *own,
                           transport **created);

/* What peers need to reach this rank. Lives as long as the link. */
const void *tcp_link_address(const transport *self, size_t *bytes);

int tcp_link_port(const transport *self);

/* Before any other use. The job, whose members have the addresses, must outlive the link. */
ddp_status tcp_link_set_job(transport *self, const job *joined);

#endif
