/* Sends and receives. */
#ifndef DDP_COMM_MAILBAG_H
#define DDP_COMM_MAILBAG_H

#include "comm/types.h"

ddp_status mailbag_open(ddp_comm *comm);

/* Tells ranks that ask that this one serves no more messages, and why if it has failed. */
void mailbag_leave_locked(ddp_comm *comm);

/* For an empty one. Does nothing to one that is not open. */
void mailbag_close_locked(ddp_comm *comm);

/* The caller goes on to wait, or to progress_hand_over_locked. */
void mailbag_submit_locked(ddp_work *work);

/* True if another rank has told why the communicator has failed. */
bool mailbag_find_told_cause(ddp_comm *comm, failure *cause);

static inline bool mailbag_is_empty(const mailbag *self) { return list_is_empty(&self->pending); }

#endif
