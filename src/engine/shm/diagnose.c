/* Says why an operation cannot complete, from what the mailboxes show. */
#include <inttypes.h>

#include "base/text.h"
#include "engine/shm/channel.h"

static bool agree(const channel *self, int rank, int other) {
    return signature_equals(&slot_of(self, rank)->signature, &slot_of(self, other)->signature);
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

static bool adopt_cause(const channel *self, int rank, failure *cause) {
    return failure_adopt(cause, &self->mailboxes[rank]->cause, self->team);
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
    failure_describe_mismatch(
        cause, self->team, self->call, self->number,
        &(witness){slot_of(self, odd)->signature, odd, 1}, slot_of(self, odd)->label,
        &(witness){slot_of(self, usual)->signature, usual, members}, slot_of(self, usual)->label);
    return true;
}

void diagnose_departure(const channel *self, int rank, failure *cause) {
    if (diagnose_mismatch(self, cause) || adopt_cause(self, rank, cause)) return;
    char how[128] = "has left: it destroyed ";
    if (self->call->signature.flags & SIGNATURE_INTERNAL) {
        text_append(how, sizeof how, "this bucket set or its communicator");
    } else {
        text_append(how, sizeof how, "its communicator after %" PRIu64 " calls",
                    atomic_load(&self->mailboxes[rank]->first_unserved) - 1);
    }
    failure_describe_loss(cause, self->team, self->call, self->number, rank, how, true);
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
        if (!neighbours_has_exited(self->engine->neighbours, self->team->job_ranks[rank])) continue;
        /* Look again: it may have completed the operation, or said why not, just before it went. */
        if (is_meeting_complete(self) || find_departed(self) >= 0) return false;
        failure_describe_loss(cause, self->team, self->call, self->number, rank,
                              "has exited or was killed", false);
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

pace diagnose_slowest(channel *self) {
    pace slowest = {atomic_load(&self->mailboxes[self->rank]->waited), self->rank};
    for (int rank = 0; self->is_connected && rank < self->size; rank++) {
        slowest =
            pace_of_slower(slowest, (pace){atomic_load(&self->mailboxes[rank]->waited), rank});
    }
    return slowest;
}
