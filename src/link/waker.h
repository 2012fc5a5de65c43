/* The thread that turns a readable descriptor into a ring of the rank's doorbell. It can also run
 * an errand for its link, since it holds no lock. */
#ifndef DDP_LINK_WAKER_H
#define DDP_LINK_WAKER_H

#include <pthread.h>
#include <stdbool.h>

#include "ddp_abi.h"
#include "link/shm/doorbell.h"

typedef struct waker {
    doorbell *bell; /* NULL unless the thread runs */
    void (*errand)(void);
    int watched_fd, poll_fd, nudge_fd;
    atomic_bool has_errand, is_stopping;
    pthread_t thread;
} waker;

ddp_status waker_start(waker *self, int watched_fd, doorbell *bell, void (*errand)(void));

/* The bell rings once, when the descriptor is readable. */
void waker_arm(waker *self);

void waker_run_errand(waker *self);

/* Accepts a zeroed waker. */
void waker_stop(waker *self);

#endif
