/* Collectives, sends and receives on a device's memory. */
#ifndef DDP_COMM_DEVICE_CALLS_H
#define DDP_COMM_DEVICE_CALLS_H

#include "comm/types.h"

/* Checks a call's stream and buffers against its device. */
ddp_status device_check_call(ddp_comm *comm, const submission *asked, const char *function);

/* Runs checked calls of one device and stream as one piece of work, and takes over their storage.
 * With a NULL `handle` they take a place in that stream. */
ddp_status device_run(ddp_comm *comm, const submission *calls, size_t count, bool is_group,
                      const char *function, ddp_work **handle);

ddp_status device_wait_on_stream(ddp_work *work, void *stream, const char *function);
ddp_status device_synchronize(ddp_comm *comm, const char *function);

#endif
