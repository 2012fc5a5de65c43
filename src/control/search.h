/* Finding rank 0. Each of the three ways ends with a greeting at its Unix socket. */
#ifndef DDP_CONTROL_SEARCH_H
#define DDP_CONTROL_SEARCH_H

#include "control/connection.h"
#include "control/meeting.h"

/* Tries until the deadline. On DDP_OK rank 0 has welcomed this rank on `link`. */
ddp_status search_for_root(const meeting *plan, waiter *wait, connection *link);

/* For rank 0: greets any other rank 0 in the same place, so that both learn of it, and returns the
 * failure that results. DDP_OK if there is none; then *busy tells whether one is about to leave. */
ddp_status search_for_rival(const meeting *plan, waiter *wait, bool *busy);

#endif
