/* Ways for tests to reach the code for InfiniBand and RoCE without such hardware. */
#ifndef DDP_LINK_UCX_TRIAL_H
#define DDP_LINK_UCX_TRIAL_H

#include "link/ucx/ucx_link.h"

typedef struct ucx_trial {
    const char *rdma_folder; /* in place of sysfs's list of devices, or NULL */
    bool pretends_rdma;      /* flush and pull over TCP, where UCX emulates them */
} ucx_trial;

ddp_status ucx_link_create_for_trial(const settings *config, const network_choice *network,
                                     arena *own, const ucx_trial *trial, transport **created);

#endif
