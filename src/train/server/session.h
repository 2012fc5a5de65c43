/* A server's side of one bucket set: its slices, and the workers that are connected. Everything
 * runs on the server's thread. Functions that return a number give 0, or the negated errno that
 * ends the caller's connection. */
#ifndef DDP_TRAIN_SERVER_SESSION_H
#define DDP_TRAIN_SERVER_SESSION_H

#include <stdatomic.h>

#include "base/list.h"
#include "control/wire.h"
#include "train/server/stream.h"

typedef struct session session;

/* What a server's sessions share. Other threads read the numbers. */
typedef struct session_table {
    list sessions;
    pool pool;
    const kernel_set *kernels;
    _Atomic uint64_t open_count, served_count, state_bytes;
} session_table;

/* One worker's connection. */
typedef struct caller {
    stream link;
    greeting hello;
    parcel *body;    /* of the frame that is being read */
    session *joined; /* NULL before its plan */
    int32_t source;
} caller;

typedef enum attendance {
    WORKER_AWAITED,
    WORKER_WORKING,
    WORKER_HELD,    /* it has updated, and is too far ahead for an answer */
    WORKER_MEETING, /* it waits for the others to do the same */
    WORKER_LEAVING, /* it has said goodbye */
    WORKER_GONE,
} attendance;

typedef struct attendee {
    attendance state;
    caller *by;            /* NULL unless it is connected */
    uint64_t steps;        /* that it has ended since the last meeting */
    bool wants_parameters; /* from the meeting */
} attendee;

/* What one source has pushed of a slice. */
typedef struct contribution {
    parcel *values; /* NULL for zeros */
    double multiplier;
    int32_t rank; /* that pushed it */
    bool has_arrived;
} contribution;

typedef struct held_slice {
    slice_plan plan;
    contribution *by_source;
    int32_t arrived;
    parcel *sum; /* in synchronous training, until the update */
    optimizer_piece piece;
    uint64_t loads; /* the number of the last one that counted */
} held_slice;

struct session {
    list node;
    session_table *table;
    uint64_t id, plan_hash;
    set_plan plan;
    held_slice *slices;
    contribution *contributions;
    char *parameters;
    const void **sources; /* scratch for a sum, as are the multipliers */
    double *multipliers;
    attendee *workers;
    int32_t worker_count, connected;
    uint64_t updated_step; /* in synchronous training */
    uint64_t progress;     /* counts the steps and updates of all workers */
    bool has_failed;
};

/* session.c */
/* Deals with a whole frame of any kind but DOOR, whose body is in from->body. */
int session_hear(session_table *table, caller *from, const frame *head);
/* Once its stream is closed. The last to leave ends the session. */
void session_part_with(caller *leaving);
/* Tells all workers of the thread's message, and serves them no further. */
void session_fail(session *self, ddp_status status);
void caller_tell_failure(session_table *table, caller *told, ddp_status status, const char *text);

/* summation.c */
int summation_hear_push(session *self, caller *from, const frame *head);
/* A PONG that names a source for which a slice of the caller's waits, if there is one. */
void summation_find_awaited(const session *self, const caller *asking, frame *pong);

/* parameters.c */
ddp_status parameters_allocate(session *self);
void parameters_free(session *self);
/* Applies the update, unless another worker's has done so, and with `answers` sends the result. */
int parameters_update(session *self, caller *from, const frame *head, bool answers);
void parameters_send(session *self, caller *to);
int parameters_hear_load(session *self, caller *from, const frame *head);
int parameters_hear_gather(session *self, caller *from, const frame *head);

static inline held_slice *session_find_slice(const session *self, int32_t index) {
    return index >= 0 && index < self->plan.slice_count ? &self->slices[index] : NULL;
}

static inline void caller_tell_done(caller *told) {
    stream_send(&told->link, (frame){.kind = FRAME_DONE}, NULL);
}

#endif
