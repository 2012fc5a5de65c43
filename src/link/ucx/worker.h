/* Starting UCX: the choice of devices and of a port. */
#ifndef DDP_LINK_UCX_WORKER_H
#define DDP_LINK_UCX_WORKER_H

#include "control/join.h"
#include "link/ucx/ucx_api.h"

typedef struct ucx_node {
    ucx_context *context;
    ucx_worker *worker;
    size_t request_bytes;
    int port;     /* on which UCX listens; 0 if unknown */
    int devices;  /* pairs of a transport and a device */
    bool is_rdma; /* one of them is InfiniBand or RoCE */
} ucx_node;

/* `rdma_folder` is sysfs's list of InfiniBand and RoCE devices. Call it with no lock held. */
ddp_status ucx_node_open(ucx_node *self, const network_choice *network, port_range ports,
                         const char *rdma_folder);

/* Accepts a zeroed node. */
void ucx_node_close(ucx_node *self);

/* Fails with UCX's status and what it has logged. */
ddp_status ucx_fail(ucx_status status, const char *what);

bool ucx_finds_rdma_port(const char *rdma_folder);

#endif
