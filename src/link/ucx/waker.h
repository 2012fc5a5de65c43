/* The thread that turns an event of UCX into a ring of the rank's doorbell. It also writes UCX's
 * messages to the log, since it holds no lock. */
#ifndef DDP_LINK_UCX_WAKER_H
#define DDP_LINK_UCX_WAKER_H

#include <pthread.h>
#include <stdbool.h>

#include "ddp_abi.h"
#include "link/shm/doorbell.h"

typedef struct ucx_waker {
    doorbell *bell; /* NULL unless the thread runs */
    int watched_fd, poll_fd, nudge_fd;
    atomic_bool is_stopping;
    pthread_t thread;
} ucx_waker;

ddp_status ucx_waker_start(ucx_waker *self, int watched_fd, doorbell *bell);

/* The bell rings once, when the descriptor is readable. */
bool ucx_waker_arm(ucx_waker *self);

void ucx_waker_flush_log(ucx_waker *self);

/* Accepts a zeroed waker. */
void ucx_waker_stop(ucx_waker *self);

#endif
