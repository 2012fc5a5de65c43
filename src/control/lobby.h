/* Rank 0's listeners and connections. Anyone may connect, so no connection is ever waited for, and
 * one that is not a rank's makes way when room runs out. */
#ifndef DDP_CONTROL_LOBBY_H
#define DDP_CONTROL_LOBBY_H

#include "control/connection.h"
#include "control/meeting.h"

typedef struct guest {
    connection link;
    bool local;     /* on the Unix socket, and so of this user */
    bool welcomed;  /* holds the rank in `hello` */
    bool ready;     /* has something to read */
    uint64_t order; /* of arrival */
    greeting hello;
} guest;

typedef struct lobby {
    int listeners[1 + ADDRESS_MOST_ENDPOINTS]; /* the Unix socket comes first */
    int listener_count;
    guest **guests; /* null where there is none */
    int capacity;
    uint64_t arrivals;
    struct pollfd *watched;
} lobby;

/* Takes the meeting's place and makes it known. Call lobby_close whatever the outcome. */
ddp_status lobby_open(lobby *room, const meeting *plan, waiter *wait);

/* Sleeps for up to `seconds`, lets newcomers in, and sets each guest's `ready`. */
ddp_status lobby_wait(lobby *room, waiter *wait, double seconds);

void lobby_dismiss(lobby *room, guest *visitor);

/* Dismisses a stranger if the process has no room for one more descriptor. */
void lobby_make_room(lobby *room);

/* Frees the place for the next join, and dismisses every guest that is not welcomed. */
void lobby_stop_listening(lobby *room);

void lobby_close(lobby *room);

#endif
