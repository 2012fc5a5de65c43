/* Finding rank 0. Each way ends at its Unix socket or, if that is out of reach, at its TCP port. */
#ifndef DDP_CONTROL_SEARCH_H
#define DDP_CONTROL_SEARCH_H

#include "control/connection.h"
#include "control/meeting.h"

/* Tries until the deadline. On DDP_OK `link` holds rank 0's welcome, and `offer` has the routes
 * that lead to it: none if it is on this machine. */
ddp_status search_for_root(const meeting *plan, waiter *wait, connection *link,
                           network_offer *offer);

/* For rank 0: greets any other rank 0 in the same place, so that both learn of it, and returns the
 * failure that results. DDP_OK if there is none; then *busy tells whether one is about to leave. */
ddp_status search_for_rival(const meeting *plan, waiter *wait, bool *busy);

#endif
