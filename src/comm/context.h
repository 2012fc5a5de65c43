/* Creating and ending a context. */
#ifndef DDP_COMM_CONTEXT_H
#define DDP_COMM_CONTEXT_H

#include "comm/types.h"

/* Joins the job. The context has one reference. */
ddp_status context_create(const ddp_comm_options *options, context **created);

/* Once every queue is closed: ends the threads, and lets go of the other ranks. */
void context_stop(context *self);

void context_release(context *self);

#endif
