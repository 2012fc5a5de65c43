/* Watches a queue whose head is blocked. For the thread that drives it, with no lock held. */
#ifndef DDP_COMM_DEADLINE_H
#define DDP_COMM_DEADLINE_H

#include "comm/types.h"

static inline void deadline_reset(queue *blocked) {
    blocked->checked_at = 0;
    blocked->stalled = 0;
}

/* True if a rank is dead, disagrees, or is later than the timeout allows. Cheap between ticks. */
bool deadline_check(queue *blocked, const ddp_work *head, double now, failure *cause);

#endif
