/* Creating and ending a context. */
#ifndef DDP_COMM_CONTEXT_H
#define DDP_COMM_CONTEXT_H

#include "comm/types.h"

/* Joins the job. The context has one reference. */
ddp_status context_create(const ddp_comm_options *options, context **created);

/* Once every communicator is closed: ends the threads, and lets go of the other ranks. */
void context_stop(context *self);

void context_release(context *self);

/* Memory for a submission, from the pool. Take gives NULL if it has run out; give accepts that. */
void *context_take_storage(context *self, size_t bytes);
void context_give_storage(context *self, void *storage);

#endif
