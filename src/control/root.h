/* Rank 0's side of the exchange: root.c leads it, root_gather.c seats the ranks, and
 * root_failure.c spreads a failure. */
#ifndef DDP_CONTROL_ROOT_H
#define DDP_CONTROL_ROOT_H

#include "base/limits.h"
#include "control/exchange.h"
#include "control/place.h"

enum { RANK_LIST_CAPACITY = 256 };

/* Every rank ends a stage before any begins the next. A job on one host leaves out the second. */
typedef enum stage { STAGE_ARRIVING, STAGE_OPENING, STAGE_RECEIVING, STAGE_DONE } stage;

typedef struct seat {
    guest *holder;  /* null until a process is welcomed as this rank */
    stage reached;  /* the first that this rank has not ended */
    int porter;     /* 0 on this machine */
    int host_ranks; /* its setting */
    int relay;      /* for a porter: the one that sends it the members */
    int relay_port; /* where it does that for others, or 0 */
    bool relays;
    int filling; /* for a porter: the newest host of its machine */
    int vacant;  /* ranks that this host can still take */
} seat;

typedef struct root {
    const exchange *task;
    const meeting *plan;
    waiter *wait;
    int size;
    lobby room;
    place place;
    seat *seats;
    network_offer *offers;
    stage stage;
    int ahead;             /* ranks that have ended the stage, counting rank 0 */
    bool has_missed_token; /* a caller that named this job did not prove to have its token */
    bool throttled;        /* the kernel refused to take more descriptors in flight */

    ddp_status status; /* the first failure */
    wire_message failure;
    uint64_t told[LIMIT_RANKS]; /* the processes that know of it */
    int told_count;
    int largest_size; /* that any rank has claimed */
} root;

/* Ends the join with the thread's message, and tells the ranks that are here. */
void root_fail(root *self, ddp_status status);

/* For a failure whose message does not say which rank had it. */
void root_fail_at(root *self, const greeting *who, ddp_status status);

void root_fail_out_of_time(root *self, const greeting *whose);

/* For one that comes after the failure. */
void root_tell_latecomer(root *self, const guest *visitor);

void root_list_late_ranks(const root *self, char list[RANK_LIST_CAPACITY]);

/* Deals with the message or the error of a guest that is not welcomed. */
void root_hear_stranger(root *self, guest *visitor);

void root_unseat(root *self, guest *holder);

/* False if the message is no fit WIRE_ARRIVAL. */
bool root_take_arrival(root *self, guest *holder);

/* Once all have arrived: sets every host_id and relay. True if there are several hosts. */
bool root_form_hosts(root *self);

#endif
