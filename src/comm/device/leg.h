/* One call on a device's memory, and what the host does for it. If NCCL carries the call, the host
 * only compares it between the ranks. Otherwise it runs the call itself, on a pinned copy. */
#ifndef DDP_COMM_DEVICE_LEG_H
#define DDP_COMM_DEVICE_LEG_H

#include "comm/device/attachment.h"

typedef struct leg {
    submission asked;
    bool is_staged;
    void *staging; /* the input, then the output */
    void *table;   /* where the staged blocks lie, or the sizes that the ranks send; or NULL */

    /* The first is the call or its signature. The second compares the sizes, or tells a sender that
     * its receiver has come. */
    ddp_work work[2];
    int work_count;
} leg;

/* Checks that the device can serve a call, before it takes its place in the order. */
ddp_status leg_check(const ddp_comm *comm, const submission *asked, const char *function);

/* Takes over the call's storage, also on failure. Enqueues the copy of a staged input. */
ddp_status leg_prepare(leg *self, attachment *device, const submission *asked);

/* Enqueues the copy of a staged output. */
ddp_status leg_deliver(const leg *self, const attachment *device, gpu_stream stream);

/* Unless `is_idle`, the pinned copy is never used again. */
void leg_free_locked(leg *self, const attachment *device, bool is_idle);

#endif
