/* The listeners and connections of rank 0 or a porter. Anyone may connect, so no connection is ever
 * waited for, and one that is not a rank's makes way when room runs out. */
#ifndef DDP_CONTROL_LOBBY_H
#define DDP_CONTROL_LOBBY_H

#include "control/connection.h"

enum { LOBBY_MOST_LISTENERS = 1 + IP_MOST_ENDPOINTS, LOBBY_MOST_OTHERS = 2 };

/* How far handout.h has come with a guest. */
typedef struct delivery {
    bool is_wanted;
    bool is_awaited; /* the last message is not yet confirmed */
    int in_flight;   /* descriptors in that message */
    int listed;      /* members sent */
    int next_mate;   /* the first rank whose memory may still have to be sent */
} delivery;

typedef struct guest {
    connection link;
    bool local;     /* on the Unix socket, and so of this user */
    bool welcomed;  /* holds the rank in `hello` */
    bool ready;     /* has something to read */
    uint64_t order; /* of arrival */
    greeting hello;
    delivery parcel;
} guest;

typedef struct lobby {
    int listeners[LOBBY_MOST_LISTENERS]; /* the Unix socket comes first */
    int listener_count;
    guest **guests; /* null where there is none */
    int capacity;
    uint64_t arrivals;
    struct pollfd *watched;
    const char *token;
    uint64_t job;
} lobby;

/* With room for that many ranks, and no listener yet. Unless the token is empty, no guest is heard
 * before it has proved to have it. Call lobby_close whatever the outcome. */
ddp_status lobby_open(lobby *room, int ranks, const char *token, uint64_t job_number);

/* Returns the port, 0 for a Unix socket, or a negated errno. */
int lobby_listen(lobby *room, const endpoint *at);

/* Likewise, on a free port of the range. An address of zeros stands for all of both families. */
int lobby_listen_in_range(lobby *room, ip_address ip, port_range ports);

/* Sleeps for up to `seconds` or until one of the others is ready, lets newcomers in, and sets each
 * guest's `ready`. */
ddp_status lobby_wait(lobby *room, waiter *wait, double seconds, const struct pollfd *others,
                      int other_count);

void lobby_dismiss(lobby *room, guest *visitor);

/* Dismisses a stranger if the process has no room for one more descriptor. */
void lobby_make_room(lobby *room);

/* Frees the place for the next join, and dismisses every guest that is not welcomed. */
void lobby_stop_listening(lobby *room);

void lobby_close(lobby *room);

#endif
