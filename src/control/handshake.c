#include "control/handshake.h"

#include <errno.h>
#include <string.h>
#include <sys/random.h>

#include "base/status.h"

/* Each side signs under its own letter, so that no proof can be played back to its maker. */
enum { BY_CALLER = 'C', BY_LISTENER = 'L' };

static void hold(handshake *self, const wire_message *hello) {
    self->held_bytes = hello->length;
    memcpy(self->held, hello->bytes, hello->length);
}

void handshake_listen(handshake *self, const char *token, uint64_t job_number) {
    *self = (handshake){.state = *token ? LISTENER_AWAITS_GREETING : HANDSHAKE_DONE,
                        .token = token,
                        .job = job_number};
}

void handshake_call(handshake *self, const char *token, uint64_t job_number,
                    const wire_message *hello) {
    *self = (handshake){.state = CALLER_AWAITS_CHALLENGE, .token = token, .job = job_number};
    hold(self, hello);
}

static digest sign(const handshake *self, unsigned char side) {
    unsigned char text[1 + 2 * NONCE_BYTES + HANDSHAKE_LONGEST_GREETING] = {side};
    memcpy(text + 1, self->listeners.bytes, NONCE_BYTES);
    memcpy(text + 1 + NONCE_BYTES, self->callers.bytes, NONCE_BYTES);
    size_t head = 1 + 2 * NONCE_BYTES;
    memcpy(text + head, self->held, self->held_bytes);
    return hmac_sha256(self->token, strlen(self->token), text, head + self->held_bytes);
}

static bool is_signed(const handshake *self, unsigned char side, const digest *shown) {
    digest expected = sign(self, side);
    return digest_equal(&expected, shown);
}

/* Nothing stands in for the kernel's numbers: one that repeats would let a recorded proof pass. */
static bool draw(wire_nonce *number) {
    return getrandom(number->bytes, NONCE_BYTES, 0) == NONCE_BYTES;
}

static int challenge_caller(handshake *self, wire_message *message, wire_message *reply) {
    greeting hello;
    if (!wire_read_greeting(message, &hello) || message->length > sizeof self->held) return -EPROTO;
    if (!draw(&self->listeners)) return -EIO;
    hold(self, message);
    self->is_about_our_job = hello.job == self->job;
    self->state = LISTENER_AWAITS_PROOF;
    wire_write_challenge(reply, self->job, &self->listeners);
    message->length = 0;
    return 0;
}

static int check_caller(handshake *self, wire_message *message, wire_message *reply) {
    digest shown;
    if (!wire_read_proof(message, &self->callers, &shown)) return -EPROTO;
    if (!is_signed(self, BY_CALLER, &shown)) {
        wire_write_empty(reply, WIRE_DENIAL);
        return HANDSHAKE_WRONG_TOKEN;
    }
    digest ours = sign(self, BY_LISTENER);
    wire_write_proof(reply, &self->listeners, &ours);
    self->state = HANDSHAKE_DONE;
    message->length = self->held_bytes;
    memcpy(message->bytes, self->held, self->held_bytes);
    return 0;
}

static int take_answer_without_challenge(handshake *self, wire_kind kind) {
    if (!*self->token) self->state = HANDSHAKE_DONE;
    /* Neither lets the caller in. A greeting is its own: TCP can connect a socket to itself. */
    if (!*self->token || kind == WIRE_REFUSAL || kind == WIRE_GREETING) return 0;
    return kind == WIRE_INVALID ? -EPROTO : HANDSHAKE_THEY_LACK_TOKEN;
}

static int meet_challenge(handshake *self, wire_message *message, wire_message *reply) {
    uint64_t theirs = 0;
    if (!wire_read_challenge(message, &theirs, &self->listeners)) {
        return take_answer_without_challenge(self, wire_kind_of(message));
    }
    if (theirs != self->job) return HANDSHAKE_OTHER_JOB;
    if (!*self->token) return HANDSHAKE_WE_LACK_TOKEN;
    if (!draw(&self->callers)) return -EIO;
    digest ours = sign(self, BY_CALLER);
    wire_write_proof(reply, &self->callers, &ours);
    self->state = CALLER_AWAITS_PROOF;
    message->length = 0;
    return 0;
}

static int check_listener(handshake *self, wire_message *message) {
    wire_nonce repeated;
    digest shown;
    if (!wire_read_proof(message, &repeated, &shown) || !is_signed(self, BY_LISTENER, &shown)) {
        return HANDSHAKE_WRONG_TOKEN;
    }
    self->state = HANDSHAKE_DONE;
    message->length = 0;
    return 0;
}

int handshake_take(handshake *self, wire_message *message, wire_message *reply) {
    reply->length = 0;
    switch (self->state) {
    case LISTENER_AWAITS_GREETING:
        return challenge_caller(self, message, reply);
    case LISTENER_AWAITS_PROOF:
        return check_caller(self, message, reply);
    case CALLER_AWAITS_CHALLENGE:
        return meet_challenge(self, message, reply);
    case CALLER_AWAITS_PROOF:
        return check_listener(self, message);
    default:
        return 0;
    }
}

bool handshake_is_about_token(int error) {
    return error == HANDSHAKE_WE_LACK_TOKEN || error == HANDSHAKE_THEY_LACK_TOKEN ||
           error == HANDSHAKE_WRONG_TOKEN;
}

const char *handshake_explain(int error) {
    if (error == HANDSHAKE_WE_LACK_TOKEN) return "asks for a token, and this rank has none";
    if (error == HANDSHAKE_THEY_LACK_TOKEN) return "has no token, and this rank has one";
    return "has another token than this rank";
}

ddp_status handshake_fail(int error, const char *place) {
    return status_fail(DDP_ERROR_MISMATCH,
                       "Cannot join: the rank 0 found through %s %s. Give all ranks the same "
                       "LIBDDP_TOKEN, or keep two jobs apart with LIBDDP_JOB.",
                       place, handshake_explain(error));
}
