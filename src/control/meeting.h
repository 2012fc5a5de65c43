/* Who this rank is and where it meets the others, worked out from the options and variables. */
#ifndef DDP_CONTROL_MEETING_H
#define DDP_CONTROL_MEETING_H

#include "control/address.h"
#include "control/waiter.h"
#include "control/wire.h"

enum { MEETING_MOST_PORTS = 8 };

#define MEETING_IF_ONE_JOB                                                                         \
    "If this is one job, give all its ranks the same LIBDDP_JOB and LIBDDP_GENERATION."

typedef struct agent_store agent_store;

/* How a rank learns the location: the name of rank 0's Unix socket. */
typedef enum meeting_way {
    MEET_BY_LAUNCHER, /* it follows from the user and the job; other hosts ask over TCP */
    MEET_AT_ADDRESS,  /* rank 0 tells it over TCP */
    MEET_IN_STORE,    /* rank 0 publishes it */
} meeting_way;

typedef struct meeting {
    meeting_way way;
    /* Where nothing but a port names the job, self.spawner is the parent that made this process
     * from its own program. Ranks of different spawners are taken to be of different jobs. */
    greeting self;
    uint64_t location; /* where this rank listens if it is rank 0 */
    const settings *config;
    address address;
    /* Rank 0 listens on the first that is free. None where no address is known or needed. */
    int ports[MEETING_MOST_PORTS];
    int port_count;
    const ddp_store *store;
    uint64_t generation;   /* a hash of the setting, or 0 */
    bool uses_agent;       /* the store is torchrun's, at `address` */
    uint64_t launcher_job; /* tells jobs and their restarts in that store apart */
    agent_store *agent;    /* once it is open */
    char place[384];       /* for messages, such as "the address node:29500" */
    const char *remedy;    /* for two jobs that meet in one place */
} meeting;

/* Random, and never 0. */
uint64_t meeting_fresh_number(void);

/* Checks the options. With a size of 1, only `self` is filled in. */
ddp_status meeting_plan(const ddp_comm_options *options, const settings *config, meeting *plan);

#endif
