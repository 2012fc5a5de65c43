/* Asks another host's kernel whether a rank is still there, by connecting to a port on which that
 * rank listens. Unlike a packet, this tells a stopped rank from a cut link, and an exit from both.
 */
#ifndef DDP_LINK_KNOCK_H
#define DDP_LINK_KNOCK_H

#include "control/ip.h"
#include "control/join.h"

/* The last bytes of a rank's network address. */
typedef struct doorstep {
    ip_address ip;
    uint32_t port; /* 0 if it listens on none */
} doorstep;

/* Finds the address at which this process listens on the port. */
doorstep doorstep_find(const network_choice *network, int port);

/* Zeros if the member has none. */
doorstep doorstep_of(const job_member *member);

typedef enum knock_result {
    KNOCK_PENDING,
    KNOCK_ANSWERED,
    KNOCK_REFUSED, /* the host is there, and the rank is not */
    KNOCK_FAILED,  /* nothing is learnt */
} knock_result;

/* Zeroed when it is not in use. */
typedef struct knock {
    bool is_pending;
    int fd;
} knock;

bool knock_is_possible(const job_member *member);

/* Starts to knock, or looks whether an answer has come. Never waits. */
knock_result knock_try(knock *self, const job_member *member);

void knock_cancel(knock *self);

#endif
