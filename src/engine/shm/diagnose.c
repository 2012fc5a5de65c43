/* Says why an operation cannot complete, from what the mailboxes show. */
#include <inttypes.h>

#include "base/text.h"
#include "engine/shm/channel.h"

static bool agree(const channel *self, int rank, int other) {
    return memcmp(&slot_of(self, rank)->signature, &slot_of(self, other)->signature,
                  sizeof(signature)) == 0;
}

/* The first rank that has arrived with another signature than the given rank's, or -1. */
static int find_disagreeing(const channel *self, int with) {
    for (int rank = 0; rank < self->size; rank++) {
        if (has_published_signature(self, rank) && !agree(self, rank, with)) return rank;
    }
    return -1;
}

/* The first rank of the largest group that made one and the same valid call. */
static int find_majority(const channel *self, int *members) {
    int best = self->rank;
    *members = 0;
    for (int rank = 0; rank < self->size; rank++) {
        if (!has_published_signature(self, rank)) continue;
        if (slot_of(self, rank)->signature.kind == COLLECTIVE_REFUSED) continue;
        int count = 0;
        for (int other = rank; other < self->size; other++) {
            count += has_published_signature(self, other) && agree(self, rank, other);
        }
        if (count > *members) {
            best = rank;
            *members = count;
        }
    }
    return best;
}

static void append_call(const channel *self, int rank, failure *cause) {
    const slot *posted = slot_of(self, rank);
    failure_append_rank(cause, self->engine->job, rank);
    failure_append(cause, " ");
    signature_append_call(cause->message, sizeof cause->message, &posted->signature, posted->label);
}

static bool adopt_cause(const channel *self, int rank, failure *cause) {
    const failure *theirs = &self->mailboxes[rank]->cause;
    ddp_status status = theirs->status;
    int32_t culprit = theirs->rank;
    if (status < DDP_ERROR_ARGUMENT) return false;
    *cause = (failure){.status = status,
                       .rank = culprit >= 0 && culprit < self->size ? culprit : -1,
                       .number = theirs->number};
    text_copy_printable(cause->operation, sizeof cause->operation, theirs->operation);
    text_copy_printable(cause->message, sizeof cause->message, theirs->message);
    return true;
}

bool diagnose_mismatch(const channel *self, failure *cause) {
    if (self->phase != PHASE_SIGNATURE || find_disagreeing(self, self->rank) < 0) return false;
    /* A rank that has failed for another reason explains why the calls no longer pair up. */
    int departed = find_departed(self);
    if (departed >= 0 && adopt_cause(self, departed, cause) &&
        cause->status != DDP_ERROR_MISMATCH) {
        return true;
    }
    int members = 0;
    int usual = find_majority(self, &members);
    int odd = find_disagreeing(self, usual);
    failure_begin(cause, DDP_ERROR_MISMATCH, odd, self->call, self->number);
    append_call(self, odd, cause);
    failure_append(cause, ", but ");
    append_call(self, usual, cause);
    if (members > 1) failure_append(cause, ", as did %d more", members - 1);
    failure_append(cause, ". All ranks must call the same collectives in the same order.");
    return true;
}

void diagnose_departure(const channel *self, int rank, failure *cause) {
    if (diagnose_mismatch(self, cause) || adopt_cause(self, rank, cause)) return;
    failure_begin(cause, DDP_ERROR_PEER_LOST, rank, self->call, self->number);
    failure_append_rank(cause, self->engine->job, rank);
    if (self->id == 0) {
        failure_append(cause, " has left: it destroyed its communicator after %" PRIu64 " calls.",
                       atomic_load(&self->mailboxes[rank]->first_unserved) - 1);
    } else {
        failure_append(cause, " has left: it destroyed this bucket set or its communicator.");
    }
    failure_append(cause, " Look for an error on that rank, or for data that ran out early.");
}

static bool is_meeting_complete(const channel *self) {
    for (int rank = 0; rank < self->size; rank++) {
        if (!has_arrived(self, rank)) return false;
    }
    return true;
}

bool diagnose_blocked(channel *self, failure *cause) {
    if (diagnose_mismatch(self, cause)) return true;
    for (int rank = 0; rank < self->size; rank++) {
        if (!neighbours_has_exited(self->engine->neighbours, rank)) continue;
        /* Look again: it may have completed the operation, or said why not, just before it went. */
        if (is_meeting_complete(self) || find_departed(self) >= 0) return false;
        failure_begin(cause, DDP_ERROR_PEER_LOST, rank, self->call, self->number);
        failure_append_rank(cause, self->engine->job, rank);
        failure_append(cause, " has exited or was killed. See its own output, or the kernel's log "
                              "for a kill for lack of memory.");
        return true;
    }
    return false;
}

bool diagnose_any_failure(channel *self, failure *cause) {
    for (int rank = 0; rank < self->size; rank++) {
        bool has_left = atomic_load(&self->mailboxes[rank]->first_unserved) != 0;
        if (has_left && adopt_cause(self, rank, cause)) return true;
    }
    return false;
}

void diagnose_late(channel *self, bool *by_rank) {
    for (int rank = 0; rank < self->size; rank++) by_rank[rank] = !has_arrived(self, rank);
}
