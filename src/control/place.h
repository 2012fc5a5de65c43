/* Where rank 0 listens, and how it makes that known. */
#ifndef DDP_CONTROL_PLACE_H
#define DDP_CONTROL_PLACE_H

#include "control/dialer.h"
#include "control/lobby.h"

/* Starts zeroed but for the plan. */
typedef struct place {
    const meeting *plan;
    bool is_published;  /* to other machines, in the store */
    bool may_be_shared; /* no bind would have failed if another rank 0 had the same address */
    double look_at;     /* when place_watch is next due */
    dialer rivals;
} place;

ddp_status place_take(place *self, lobby *room, waiter *wait);

/* Call it while ranks are missing; it never waits. Opens the place to other machines once one asks
 * in the store. Sets *verdict, with the thread's message, if there is a second rank 0. */
ddp_status place_watch(place *self, lobby *room, waiter *wait, ddp_status *verdict);

void place_leave(place *self);

#endif
