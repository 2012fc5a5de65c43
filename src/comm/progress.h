/* Who drives the queues: any thread that waits, and the progress thread when none does. */
#ifndef DDP_COMM_PROGRESS_H
#define DDP_COMM_PROGRESS_H

#include "comm/types.h"

typedef struct wait_goal {
    bool (*is_met_locked)(const void *subject);
    const void *subject;
    double seconds; /* negative: no limit */
    bool is_interruptible;
    bool awaits_callbacks; /* on the callback thread, run them: nobody else would */
    bool polls;            /* no doorbell rings when it is met */
} wait_goal;

typedef enum { WAIT_MET, WAIT_EXPIRED, WAIT_INTERRUPTED } wait_end;

/* Drives until the goal is met. Lets go of the lock meanwhile. */
wait_end progress_wait_locked(context *self, const wait_goal *goal);

/* For a thread that submitted work and will not wait: makes sure that another one drives. */
void progress_hand_over_locked(context *self);

/* Drives what can move at once, and wakes no thread for the rest. Lets go of the lock meanwhile. */
void progress_nudge_locked(context *self);

/* Other ranks have questions and messages for this one, whatever it is doing. Lets go of the lock.
 */
void progress_serve_other_ranks_locked(context *self);

/* The progress thread's body: returns when the context stops. */
void progress_serve(context *self);

#endif
