/* Sends a lobby's guests the list of members and, on a Unix socket, the memory of their hosts. */
#ifndef DDP_CONTROL_HANDOUT_H
#define DDP_CONTROL_HANDOUT_H

#include "control/exchange.h"
#include "control/lobby.h"

/* Sends the next message to each guest that wants one and has confirmed the last. Sets *throttled
 * if the kernel takes no more descriptors for now, which no event will end. */
ddp_status handout_send(const exchange *task, lobby *room, bool *throttled);

/* For WIRE_RECEIVED. False if nothing was sent. */
bool handout_confirm(guest *receiver);

/* Whether a list that a peer sent keeps the promises of job_member, which later layers index by. */
bool handout_is_sound(const job_member *members, int size, bool has_network);

/* The first rank from `first` on that shares the host of `rank`, or the size if there is none. */
int handout_next_mate(const exchange *task, int rank, int first);

#endif
