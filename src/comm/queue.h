/* Ordered queues of operations, and the failure that ends them all. */
#ifndef DDP_COMM_QUEUE_H
#define DDP_COMM_QUEUE_H

#include "comm/types.h"

/* Adds a zeroed queue, on a connected channel, to the communicator. */
void queue_open_locked(queue *self, ddp_comm *comm, const engine *of_channel, channel *connected);

/* Leaves and closes the channel of an empty queue. Does nothing to one that is not open. */
void queue_close_locked(queue *self);

/* The caller goes on to wait, or to progress_hand_over_locked. */
void queue_submit_locked(queue *self, ddp_work *work);

/* The same for a caller that will wait. If nothing else is to be driven, the work gets its first
 * turn here, which is all that a small one needs. True if it has then succeeded. */
bool queue_submit_and_try_locked(queue *self, ddp_work *work);

/* Poisons the communicator unless it is already, and tells the other ranks. Whoever drives then
 * completes the pending work. */
void queue_fail_all_locked(ddp_comm *comm, const failure *cause);

#endif
