/* One rank's link with all that it stands on. In C, since C++ cannot read the arena's headers. */
#ifndef DDP_TESTS_LINK_RIG_H
#define DDP_TESTS_LINK_RIG_H

#include "link/link.h"

typedef struct rig rig;

typedef enum rig_kind {
    RIG_SHM,
    RIG_TCP,
    RIG_UCX, /* over TCP */
    RIG_RDMA /* the code for InfiniBand and RoCE, over UCX's emulation on TCP */
} rig_kind;

/* Collective. `rdma_folder` stands in for sysfs's list of devices, unless it is NULL. */
ddp_status rig_open(rig_kind kind, const char *rdma_folder, rig **opened);
void rig_close(rig *self);

transport *rig_link(const rig *self);

/* Memory that the link may expose. */
void *rig_allocate(rig *self, size_t bytes);
void rig_free(void *data);

/* Sleeps as a waiting thread does, unless the link has work. False if the time ran out. */
bool rig_sleep(rig *self, double seconds);

/* Where a shared-memory link has written its packets for a peer, and where that peer is told. */
char *rig_tube(rig *self, int peer);
void rig_announce_tube(rig *self, int peer, uint64_t offset);

/* Where a rank's link listens, and the key that it asks of callers. Only for RIG_TCP. */
int rig_port(const rig *self, int rank);
const void *rig_key(const rig *self, int rank);

#endif
