/* The thread that fails a communicator whose flights cannot land, and so aborts NCCL. It neither
 * calls the driver nor drives a queue: both can block for as long as a kernel is stuck. */
#ifndef DDP_COMM_DEVICE_WATCH_H
#define DDP_COMM_DEVICE_WATCH_H

#include "comm/device/flight.h"

/* Does nothing the second time. */
ddp_status watch_start_locked(context *owner);

static inline void watch_wake_locked(context *owner) {
    owner->watch.has_news = true;
    if (owner->watch.is_asleep) pthread_cond_signal(&owner->watch.needed);
}

/* Once the context is stopping. */
void watch_stop(context *owner);

/* NCCL has failed, with the thread's message. That is often only how a dead rank shows, so the
 * communicator fails a little later, with the best cause that is known by then. */
void watch_complain_locked(const flight *about, ddp_status status);

#endif
