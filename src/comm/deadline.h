/* Watches work that is blocked. For the thread that drives it. */
#ifndef DDP_COMM_DEADLINE_H
#define DDP_COMM_DEADLINE_H

#include "comm/types.h"

static inline void deadline_reset(queue *blocked) {
    blocked->checked_at = 0;
    blocked->stalled = 0;
}

static inline double deadline_timeout_of(const ddp_work *work) {
    return work->submitted.timeout > 0 ? work->submitted.timeout : work->comm->timeout;
}

/* The seconds to count since the last check, or 0 if the next is not due. `checked_at` starts as 0.
 */
double deadline_tick(double *checked_at, double now);

/* With no lock held. True if a rank is dead, disagrees, or is later than the timeout allows. Cheap
 * between ticks. */
bool deadline_check(queue *blocked, const ddp_work *head, double now, failure *cause);

#endif
