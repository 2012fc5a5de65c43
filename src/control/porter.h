/* On each machine but rank 0's, one rank is the porter: the first to take the name of a Unix socket
 * that follows from the join and the user. Those that can connect there are its machine. It
 * collects and hands out their memory, and passes on the list of members: to them, and to other
 * porters.
 *
 * It reports nothing about its guests: each has a connection of its own to rank 0. */
#ifndef DDP_CONTROL_PORTER_H
#define DDP_CONTROL_PORTER_H

#include "control/exchange.h"
#include "control/lobby.h"

/* The socket's name. `ticket` is from rank 0's welcome, and is the job in greetings to a porter. */
endpoint porter_door(uint64_t ticket);

/* Deals with the guests that lobby_wait found ready. */
ddp_status porter_hear_guests(const exchange *task, lobby *room);

#endif
