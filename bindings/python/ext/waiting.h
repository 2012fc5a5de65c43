/* A call into the library with the GIL released, during which signal handlers still run. */
#ifndef DDP_PYTHON_WAITING_H
#define DDP_PYTHON_WAITING_H

#include "common.h"

typedef struct waiting {
    struct waiting *outer;
    PyThreadState *thread;
    bool defers_signals; /* the caller runs the handlers itself, between short waits */
    bool raised;         /* Python code that ran during the call left an exception set */
} waiting;

/* Releases the GIL. */
void waiting_begin(waiting *call);

/* Takes the GIL back. Fails with what Python code raised meanwhile, else for a bad status. */
bool waiting_end(waiting *call, ddp_status status);

/* For callbacks that the library makes on the waiting thread: takes the GIL, unless it returns
 * false. waiting_resume gives it up again, and says whether the call may go on. */
bool waiting_suspend(void);
bool waiting_resume(void);

/* Every communicator's ddp_interrupted_fn. Needs no GIL. */
int32_t waiting_poll_signals(void *unused);

/* True while that callback runs Python code on this thread, which may not call the library. */
bool waiting_is_in_signal_handler(void);
bool waiting_check_not_in_signal_handler(void);

#endif
