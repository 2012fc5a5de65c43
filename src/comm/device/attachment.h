/* A communicator's device. Locking is as in comm/types.h. */
#ifndef DDP_COMM_DEVICE_ATTACHMENT_H
#define DDP_COMM_DEVICE_ATTACHMENT_H

#include "comm/types.h"
#include "engine/nccl/nccl_comm.h"

enum { MOST_FLIGHTS = 8191 };

/* Pinned, so that the host and the device both reach it. */
typedef struct noticeboard {
    _Atomic uint32_t is_spoiled; /* set before an abort lets kernels end without their result */
    gpu_mark marks[MOST_FLIGHTS];
} noticeboard;

struct attachment {
    ddp_comm *comm;
    gpu *gpu;
    gpu_stream stream;
    gpu_stream copies; /* for staging, which a receive that holds the other must not delay */
    noticeboard *board;

    /* NULL until the ranks have attached; then "nccl" or "staged". */
    const char *_Atomic transport;
    nccl_comm *nccl; /* set before that, and NULL if staged */

    list in_context;
    list flights; /* oldest first */
    list spare_flights;
    int flights_made;
    bool has_faulted;
    bool has_lost_flight; /* that the device may yet write the mark of */

    /* The watch's: */
    double checked_at, stalled, failed_at;
    failure complaint; /* NCCL's, which counts if no better cause is found in time */
    double complaint_due;
};

/* Local. Gives the communicator this device, unless it has that one. Needs gpu_enter. */
ddp_status attachment_open(ddp_comm *comm, gpu *device, const char *function, attachment **opened);

/* Collective. Does nothing the second time. Needs gpu_enter. */
ddp_status attachment_connect(attachment *self, const char *function);

/* All of that, for ddp_comm_attach_device and commit. Takes its place in the order if refused. */
ddp_status attachment_establish(ddp_comm *comm, int32_t index, const char *function);

/* Once no flight is left: gives up all that belongs to the driver and to NCCL. Lets go of the lock.
 */
void attachment_close_locked(attachment *self);

/* With the communicator's last reference. Accepts NULL. */
void attachment_free(attachment *self);

#endif
