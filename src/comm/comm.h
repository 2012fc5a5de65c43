/* Communicators. `function` is the exported function's name, for messages. */
#ifndef DDP_COMM_COMM_H
#define DDP_COMM_COMM_H

#include "comm/types.h"

ddp_status comm_create(const ddp_comm_options *options, ddp_comm **created);

/* Ends the communicator and drops the user's reference. */
void comm_destroy(ddp_comm *comm);

static inline void comm_retain(ddp_comm *comm) { atomic_fetch_add(&comm->references, 1); }
void comm_release(ddp_comm *comm);

/* DDP_OK, or why no work can be submitted. */
ddp_status comm_check_locked(const ddp_comm *comm, const char *function);

/* Runs the call in the communicator's order. Blocks if `handle` is NULL. */
ddp_status comm_run(ddp_comm *comm, const collective *call, double timeout, const char *function,
                    ddp_work **handle);

/* Takes a place in the order for a call that is refused. Keeps the thread's message. */
void comm_refuse(ddp_comm *comm, const char *reason);

/* Poisons the communicator, with this rank and the text as the cause. */
void comm_fail_here_locked(ddp_comm *comm, ddp_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* The first failure, also one that has so far only reached other ranks; NULL if there is none. */
const failure *comm_find_failure(ddp_comm *comm);

#endif
