/* The two sides of a join. Each fills `members`, whose own entry is already set; after a failure
 * the caller closes the descriptors that it holds. wire.h shows the conversation. */
#ifndef DDP_CONTROL_EXCHANGE_H
#define DDP_CONTROL_EXCHANGE_H

#include "control/meeting.h"

/* Rank 0 collects every rank's descriptor and hands each rank all the others. */
ddp_status exchange_as_root(const meeting *plan, waiter *wait, int memory_fd, job_member *members);

ddp_status exchange_as_member(const meeting *plan, waiter *wait, int memory_fd,
                              job_member *members);

/* The rank whose descriptor is the nth that `receiver` is sent. */
static inline int exchange_nth_other(int receiver, int n) { return n < receiver ? n : n + 1; }

#endif
