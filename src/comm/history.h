/* The ring of a rank's recent operations, and the times that the counters report. */
#ifndef DDP_COMM_HISTORY_H
#define DDP_COMM_HISTORY_H

#include "comm/types.h"

ddp_status history_init(history *self, size_t capacity);
void history_free(history *self);

/* Measures the length of a tick again. The longer the context has lived, the better. */
void history_calibrate_locked(history *self);

/* `number` and `bucket_set` are 0 where there is none. Times are from clock_ticks. */
void history_start_locked(ddp_work *work, uint64_t number, uint64_t bucket_set, uint64_t started);

/* For work that has started. */
void history_end_locked(ddp_work *work, ddp_status status, uint64_t now);

/* `change` is 1 when a caller starts to wait on the communicator, and -1 when it stops. */
void history_count_waiter_locked(ddp_comm *comm, int change);

/* Sets the counters' times. */
void history_read_times_locked(ddp_comm *comm, ddp_counters *counters);

static inline double history_seconds_waited_locked(const ddp_comm *comm) {
    return (double)comm->times.waited * comm->context->history.tick_seconds;
}

/* How many of the last operations are kept, and one of them: 0 is the newest. */
size_t history_count_locked(const history *self);
ddp_operation history_get_locked(const history *self, size_t age);

/* Such as "in allreduce #5", for the other ranks. */
void history_describe_activity_locked(const history *self, char activity[POST_ACTIVITY_BYTES]);

/* Lists the last few, for the log. */
void history_describe_recent_locked(const history *self, char *text, size_t capacity);

#endif
