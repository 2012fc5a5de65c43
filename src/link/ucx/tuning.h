/* What we ask of UCX through its configuration API. A variable that the user set always wins. */
#ifndef DDP_LINK_UCX_TUNING_H
#define DDP_LINK_UCX_TUNING_H

#include "base/numbers.h"
#include "control/join.h"
#include "link/ucx/ucx_api.h"

#define UCX_PACKET_LIMIT (256 * KIB)

typedef struct ucx_tuning {
    const network_choice *network;
    const char *rdma_devices; /* such as "mlx5_0:1,mlx5_1:1"; empty to tune for TCP alone */
    int port;                 /* 0 for any */
} ucx_tuning;

ucx_status ucx_tune(ucx_config *config, const ucx_tuning *wanted);

/* The user's value for a setting of UCX's TCP transport, such as "PORT_RANGE", or NULL. */
const char *ucx_users_tcp_value(const char *name);

/* The size of TCP's receive segments, which UCX takes to be equal on all ranks. */
uint64_t ucx_segment_bytes(void);

#endif
