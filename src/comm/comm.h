/* Communicators. `function` is the exported function's name, for messages. */
#ifndef DDP_COMM_COMM_H
#define DDP_COMM_COMM_H

#include "base/hash.h"
#include "comm/types.h"

ddp_status comm_create(const ddp_comm_options *options, ddp_comm **created);

/* A communicator that has no queue yet. `job_ranks` are as for team_init. */
ddp_status comm_make(context *owner, uint64_t id, const int32_t *job_ranks, int32_t size,
                     ddp_comm **made);

/* Ends the communicator and drops the user's reference. */
void comm_destroy(ddp_comm *comm);

static inline void comm_retain(ddp_comm *comm) { atomic_fetch_add(&comm->references, 1); }
void comm_release(ddp_comm *comm);

typedef enum {
    PART_MAIL,
    PART_BUCKETS,
    PART_MEETING,
    PART_SPLIT,
    PART_SUBSET,
    PART_ELECTION,
    PART_SURVIVORS
} comm_part;

/* An id for a channel, line or communicator that stems from this one. Its ranks compute the same,
 * so they need no exchange to agree. */
static inline uint64_t comm_name_part(const ddp_comm *comm, comm_part part, uint64_t number) {
    return hash_number(hash_number(hash_number(HASH_START, comm->id), part), number);
}

/* DDP_OK, or why no work can be submitted. */
ddp_status comm_check_locked(const ddp_comm *comm, const char *function);

/* Starts the work's call. The caller goes on to wait, or to progress_hand_over_locked. */
void comm_submit_locked(ddp_work *work);

/* As work_create_locked, for work whose place in the order would otherwise be lost. */
ddp_status comm_create_work_locked(ddp_comm *comm, ddp_work **created);

/* Runs the call, and takes over its storage. Blocks if `handle` is NULL. */
ddp_status comm_run(ddp_comm *comm, const submission *asked, const char *function,
                    ddp_work **handle);

/* The same for a blocking call that lies in work of the caller's own. */
ddp_status comm_block_on(ddp_work *work, const char *function);

/* For the library's own use: blocks until `all` has `bytes` from each rank. `purpose` is zeroed
 * but for what collective_set_purpose sets. */
ddp_status comm_exchange(ddp_comm *comm, const collective *purpose, const void *own, void *all,
                         size_t bytes, const char *function);

/* Takes a place in the order for a call that is refused. Keeps the thread's message. */
void comm_refuse(ddp_comm *comm, const char *reason);

/* Closes a bucket set's queue. Ranks that still need it hear of a refusal that is pending here. */
void comm_leave_queue_locked(queue *left);

/* Poisons the communicator, with this rank and the text as the cause. */
void comm_fail_here_locked(ddp_comm *comm, ddp_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* The same for a step that has just failed with the thread's message. The second returns the
 * status. */
void comm_fail_with_message_locked(ddp_comm *comm, ddp_status status);
ddp_status comm_fail_locally(ddp_comm *comm, ddp_status status, const char *function);

/* The first failure, also one that has so far only reached other ranks; NULL if there is none. */
const failure *comm_find_failure(ddp_comm *comm);

#endif
