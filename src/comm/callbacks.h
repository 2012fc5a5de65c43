/* The thread that runs users' callbacks, so that a slow one never holds up data. */
#ifndef DDP_COMM_CALLBACKS_H
#define DDP_COMM_CALLBACKS_H

#include "comm/types.h"

/* The thread's body: returns when the context stops and no callback is left. */
void callbacks_serve(context *self);

/* Not for a communicator that is closed. */
void callbacks_post_locked(ddp_comm *comm, callback *posted);

bool callbacks_run_here_locked(const context *self);

/* Runs the oldest, letting go of the lock meanwhile. False if there is none. */
bool callbacks_run_one_locked(context *self);

#endif
