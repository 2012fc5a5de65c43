/* Work: an operation's state from submission to completion, and the handles that users hold. */
#ifndef DDP_COMM_WORK_H
#define DDP_COMM_WORK_H

#include "comm/types.h"

/* Sets every field but the call and what only a message needs, for work that is not a handle. */
void work_init(ddp_work *work, ddp_comm *comm);

/* A pending handle with two references: the caller's, and one that completion drops. Handles are
 * reused, so steady training allocates none. */
ddp_status work_create_locked(ddp_comm *comm, ddp_work **created);

/* The message must live as long as the work. Work that is not a handle may be gone afterwards. */
void work_complete_locked(ddp_work *work, ddp_status status, const char *message);

/* Returns the status, and sets the thread's message for a failure. */
ddp_status work_test(ddp_work *work);

/* DDP_PENDING when the time, if not negative, is up or the wait is interrupted. */
ddp_status work_wait(ddp_work *work, double seconds);

/* Drives for a moment, without waiting and without touching the thread's message. */
void work_poll(ddp_work *work);

/* For a blocking call, which cannot return while its buffers are in use: if it is interrupted, it
 * poisons the communicator. */
ddp_status work_block_locked(ddp_work *work, const char *function);

ddp_status work_on_complete(ddp_work *work, ddp_work_fn user_callback, void *user);

/* For the caller's reference from work_create_locked. */
void work_release(ddp_work *work);

#endif
