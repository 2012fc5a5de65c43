/* The link between hosts, over UCX, which it loads on first use. */
#ifndef DDP_LINK_UCX_UCX_LINK_H
#define DDP_LINK_UCX_UCX_LINK_H

#include "control/join.h"
#include "link/link.h"
#include "link/shm/arena.h"

/* The arena must outlive the link, which rings its doorbell and registers its blocks. */
ddp_status ucx_link_create(const settings *config, const network_choice *network, arena *own,
                           transport **created);

/* What peers need to reach this rank. Lives as long as the link. */
const void *ucx_link_address(const transport *self, size_t *bytes);

/* On which UCX listens for TCP, or 0. */
int ucx_link_port(const transport *self);

/* Before any other use. The job, whose members have the addresses, must outlive the link. */
ddp_status ucx_link_set_job(transport *self, const job *joined);

/* Whether a UCX is installed that create would try. Runs none of its code. */
bool ucx_is_installed(const settings *config);

/* Whether the kernel has an active port for InfiniBand or RoCE. */
bool ucx_has_rdma_port(void);

#endif
