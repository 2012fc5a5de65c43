/* Both ends of a connection prove that they have the job's token, without showing it.
 *
 *     caller                          listener
 *     GREETING      --------->        held back, so that a stranger's changes nothing
 *                   <---------        CHALLENGE: its job and a random number
 *     PROOF         --------->        a random number, and an HMAC of both numbers and the greeting
 *                   <---------        PROOF, or DENIAL
 *
 * The caller goes first, so that a stranger gets nothing to try guesses on. A listener without a
 * token answers the greeting at once. */
#ifndef DDP_CONTROL_HANDSHAKE_H
#define DDP_CONTROL_HANDSHAKE_H

#include "control/wire.h"

enum { HANDSHAKE_LONGEST_GREETING = 512 };

/* Why a handshake failed: errors that no socket gives. */
enum {
    HANDSHAKE_OTHER_JOB = -10001,
    HANDSHAKE_WE_LACK_TOKEN = -10002,
    HANDSHAKE_THEY_LACK_TOKEN = -10003,
    HANDSHAKE_WRONG_TOKEN = -10004,
};

typedef enum handshake_state {
    HANDSHAKE_DONE,
    LISTENER_AWAITS_GREETING,
    LISTENER_AWAITS_PROOF,
    CALLER_AWAITS_CHALLENGE,
    CALLER_AWAITS_PROOF,
} handshake_state;

typedef struct handshake {
    handshake_state state;
    const char *token; /* empty if there is none */
    uint64_t job;
    bool is_about_our_job; /* a listener's: the greeting says so */
    wire_nonce listeners, callers;
    size_t held_bytes;
    unsigned char held[HANDSHAKE_LONGEST_GREETING];
} handshake;

void handshake_listen(handshake *self, const char *token, uint64_t job_number);
void handshake_call(handshake *self, const char *token, uint64_t job_number,
                    const wire_message *hello);

/* Takes the next whole message. Afterwards `message` is the one to act on, and `reply` the one to
 * send; either may have length 0. Returns 0, one of the errors above, or a negated errno. */
int handshake_take(handshake *self, wire_message *message, wire_message *reply);

bool handshake_is_about_token(int error);

/* For such an error of a caller: completes a sentence about the listener. */
const char *handshake_explain(int error);

/* Likewise for a join. `place` is where it called. */
ddp_status handshake_fail(int error, const char *place);

#endif
