/* Greets rank 0 over TCP at many endpoints at once, so that one that leads nowhere delays none. */
#ifndef DDP_CONTROL_DIALER_H
#define DDP_CONTROL_DIALER_H

#include "control/connection.h"
#include "control/meeting.h"

typedef enum call_state { CALL_IDLE, CALL_CONNECTING, CALL_GREETED, CALL_ANSWERED } call_state;

typedef struct call {
    endpoint to;
    endpoint from; /* once it is answered */
    call_state state;
    double due;      /* when to start, or to give up */
    double patience; /* seconds that one try may take; doubles whenever it runs out */
    /* What ended the last try: a negated errno, -EBUSY after WIRE_RETRY, -EADDRINUSE for another
     * job or program, -ENODATA for silence, HANDSHAKE_WRONG_TOKEN for any difference in tokens; 0
     * before that. */
    int error;
    connection link;
} call;

/* Starts zeroed but for the plan. */
typedef struct dialer {
    const meeting *plan;
    call *calls[IP_MOST_ENDPOINTS];
    int count;
    resolver names;
    uint64_t location; /* as rank 0 gave it; 0 until then */
    double settle_at;  /* when to stop waiting for further answers */
} dialer;

/* Calls that are under way to any of these endpoints go on. */
ddp_status dialer_aim(dialer *self, const endpoint_list *targets);

/* Aims at the plan's address and ports, as far as the name has resolved. */
ddp_status dialer_aim_at_address(dialer *self);

/* Sleeps for up to `seconds`. DDP_OK once rank 0 has answered and the other calls have had their
 * chance; DDP_PENDING until then. */
ddp_status dialer_step(dialer *self, const greeting *hello, waiter *wait, double seconds);

/* Whether there are calls, and each has ended at least once. */
bool dialer_has_tried_all(const dialer *self);

bool dialer_has_met(const dialer *self, int error);

/* Appends a sentence on what the calls met, if there are any. */
void dialer_explain(const dialer *self, char *text, size_t capacity);

/* Forgets all calls and answers. */
void dialer_hang_up(dialer *self);

void dialer_close(dialer *self);

/* For HANDSHAKE_OTHER_JOB in a place that can only be meant for this job. */
ddp_status dialer_fail_other_job(const meeting *plan);

/* For an answer that is neither a failure nor what was expected. */
ddp_status dialer_fail_stranger(const meeting *plan);

#endif
