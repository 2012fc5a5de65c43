/* The communicators that the binding has lent. A compiled program names one by its number, so it
 * holds no address, and can outlive the communicator. */
#ifndef DDP_JAX_TEAMS_H
#define DDP_JAX_TEAMS_H

#include <pthread.h>
#include <stdbool.h>

#include "library.h"

typedef struct gradient_set gradient_set;

typedef struct team {
    int64_t number;
    ddp_comm *comm;
    int users;            /* handlers that have entered, or wait to */
    pthread_mutex_t turn; /* held from enter to leave; guards the fields below */
    ddp_group *group;
    void *pack;
    gradient_set *sets;
    uint32_t last_ticket;
    struct team *next;
} team;

/* Returns the team's number, or 0 if memory ran out. */
EXPORTED int64_t ddp_jax_borrow(ddp_comm *comm);

/* Aborts the handlers that still use the communicator, and waits until they have left. */
EXPORTED void ddp_jax_give_back(ddp_comm *comm);

/* Null if the communicator has been given back. */
team *team_enter(int64_t number);
void team_leave(team *self);

#endif
