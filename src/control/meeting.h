/* Who this rank is and where it meets the others, worked out from the options and variables. */
#ifndef DDP_CONTROL_MEETING_H
#define DDP_CONTROL_MEETING_H

#include "control/address.h"
#include "control/wire.h"

/* How a rank learns the location: the name of rank 0's Unix socket. */
typedef enum meeting_way {
    MEET_BY_LAUNCHER, /* it follows from the user and the job */
    MEET_AT_ADDRESS,  /* rank 0 tells it over TCP */
    MEET_IN_STORE,    /* rank 0 publishes it */
} meeting_way;

typedef struct meeting {
    meeting_way way;
    /* Where nothing but a port names the job, self.spawner is the parent that made this process
     * from its own program. Ranks of different spawners are taken to be of different jobs. */
    greeting self;
    uint64_t location; /* where this rank listens if it is rank 0 */
    address address;
    endpoint_list endpoints; /* of the address, once looked up */
    const ddp_store *store;
    char place[320];    /* for messages, such as "the address node:29500" */
    const char *remedy; /* for two jobs that meet in one place */
} meeting;

/* Checks the options. With a size of 1, only `self` is filled in. */
ddp_status meeting_plan(const ddp_comm_options *options, const settings *config, meeting *plan);

#endif
