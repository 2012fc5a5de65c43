/* A rank that is stuck asks those that it waits for. They answer, also when idle, that they have
 * left, that they are the cause, or for whom they wait in turn. So a timeout names the rank at the
 * end of the chain, and no rank has to watch all the others. */
#include <stdlib.h>
#include <string.h>

#include "link/post/office.h"

/* Every rank that waits calls the roll, so its connections grow with the square of this. */
enum { LARGEST_ROLL = 128 };

static void ask(line *self, int peer) {
    const envelope outside = {
        .kind = ENVELOPE_INQUIRY, .line = self->id, .tag = atomic_load(&self->operation)};
    office_contact(self->office, peer)->inquired_in = self->office->serial;
    notice_queue(self->office, peer, outside, NULL, 0);
}

/* Questions must not pile up before a stopped rank, where they would block what matters. */
static void ask_once(line *self, int peer) {
    correspondent *other = office_contact(self->office, peer);
    if (!other->owes_answer) ask(self, peer);
    other->owes_answer = true;
}

static void probe(post_office *office, int peer) {
    transport *link = office_contact(office, peer)->link;
    link->functions->probe(link, peer);
}

/* One rank each time: asking all at once would connect to all at once. */
static void poll_next(line *self) {
    const team *ranks = self->team;
    for (int i = 0; i < ranks->size; i++) {
        self->next_polled = (self->next_polled + 1) % ranks->size;
        int peer = ranks->job_ranks[self->next_polled];
        if (self->next_polled == ranks->rank) continue;
        if (line_is_gone(self, peer)) {
            requests_fail_with(self, peer);
            continue;
        }
        ask_once(self, peer);
        probe(self->office, peer);
        return;
    }
}

void line_ask(line *self, int rank) {
    int peer = self->team->job_ranks[rank];
    office_lock(self->office);
    ask_once(self, peer);
    probe(self->office, peer);
    sending_flush(self->office);
    office_unlock(self->office);
}

void line_start_operation(line *self, uint64_t number) {
    atomic_store_explicit(&self->operation, number, memory_order_relaxed);
}

static bool awaits_absentee(const line *self) {
    LIST_EACH(node, &self->requests) {
        if (LIST_OWNER(node, request, in_line)->awaits_absentee) return true;
    }
    return false;
}

bool line_awaits_absentee(line *self) {
    office_lock(self->office);
    bool is_known = awaits_absentee(self);
    office_unlock(self->office);
    return is_known;
}

void line_inquire(line *self) {
    post_office *office = self->office;
    double now = clock_now();
    office_lock(office);
    uint64_t sweep = ++office->serial;
    bool has_wildcard = false;
    LIST_EACH(node, &self->requests) {
        request *each = LIST_OWNER(node, request, in_line);
        has_wildcard |= each->peer < 0;
        if (each->peer < 0 || each->peer == office->job->rank) continue;
        correspondent *other = &office->correspondents[each->peer];
        other->awaited_in = sweep;
        if (each->asked_at == 0) {
            each->asked_at = now;
            if (other->inquired_in != sweep) ask(self, each->peer);
        } else if (now - each->asked_at > SECONDS_TO_ANSWER) {
            each->blamed = each->rank;
            each->blame_distance = 0;
            each->awaits_absentee = false;
        }
    }
    /* Apart from the loop above, since a probe may end any request. */
    for (int rank = 0; rank < self->team->size; rank++) {
        int peer = self->team->job_ranks[rank];
        if (office->correspondents[peer].awaited_in == sweep) probe(office, peer);
    }
    if (has_wildcard) poll_next(self);
    sending_flush(office);
    office_unlock(office);
}

/* Ranks that wait for each other pass an outdated blame round, and so ever further. */
static const request *find_nearest_blame(const line *self) {
    const request *nearest = NULL;
    LIST_EACH(node, &self->requests) {
        const request *each = LIST_OWNER(node, request, in_line);
        if (each->blamed >= 0 && (!nearest || each->blame_distance < nearest->blame_distance))
            nearest = each;
    }
    return nearest;
}

void inquiry_answer(post_office *office, int peer, const envelope *outside) {
    line *on = line_find(office, outside->line);
    if (on && on->own_unserved) {
        line_tell_departure(on, peer);
        return;
    }
    envelope state = {.kind = ENVELOPE_STATE, .rank = BLAME_SELF, .line = outside->line};
    state.bytes = on ? atomic_load(&on->operation) : 0;
    state.tag =
        state.bytes < outside->tag || (on && state.bytes == outside->tag && awaits_absentee(on));
    if (on && !list_is_empty(&on->requests)) {
        const request *nearest = find_nearest_blame(on);
        state.rank = nearest ? nearest->blamed : BLAME_UNKNOWN;
        state.key = nearest ? (uint64_t)nearest->blame_distance + 1 : 0;
    }
    notice_queue(office, peer, state, NULL, 0);
}

void inquiry_hear_state(post_office *office, int peer, const envelope *outside) {
    line *on = line_find(office, outside->line);
    if (!on || !on->team) return;
    /* One that is behind only because it waits for another is no absentee. */
    if (on->is_absent)
        on->is_absent[peer] = outside->bytes < on->roll_operation && outside->rank == BLAME_SELF;
    LIST_EACH(node, &on->requests) {
        request *each = LIST_OWNER(node, request, in_line);
        if (each->peer != peer) continue;
        each->asked_at = 0;
        each->awaits_absentee = outside->tag != 0;
        each->blamed = outside->rank == BLAME_SELF ? each->rank : outside->rank;
        bool has_gone_round = outside->key >= (uint64_t)on->team->size;
        each->blame_distance = has_gone_round ? 0 : (int)outside->key;
        if (has_gone_round || each->blamed >= on->team->size || each->blamed == on->team->rank)
            each->blamed = BLAME_UNKNOWN;
    }
}

/* Marks the ranks that have said that they are absent. True if there is any. */
static bool call_roll(line *self, bool *by_rank) {
    const team *ranks = self->team;
    size_t job_size = (size_t)ranks->job->size;
    if (ranks->size > LARGEST_ROLL) return false;
    if (!self->is_absent) self->is_absent = calloc(job_size, sizeof(bool));
    if (!self->is_absent) return false;
    if (self->roll_operation != atomic_load(&self->operation)) memset(self->is_absent, 0, job_size);
    self->roll_operation = atomic_load(&self->operation);
    bool has_absentee = false;
    for (int rank = 0; rank < ranks->size; rank++) {
        if (rank == ranks->rank) continue;
        ask_once(self, ranks->job_ranks[rank]);
        by_rank[rank] = self->is_absent[ranks->job_ranks[rank]];
        has_absentee |= by_rank[rank];
    }
    sending_flush(self->office);
    return has_absentee;
}

void line_find_late(line *self, bool *by_rank) {
    office_lock(self->office);
    for (int rank = 0; rank < self->team->size; rank++) by_rank[rank] = false;
    bool knows_any = call_roll(self, by_rank) || find_nearest_blame(self);
    LIST_EACH(node, &self->requests) {
        const request *each = LIST_OWNER(node, request, in_line);
        int rank = knows_any ? each->blamed : each->rank;
        if (rank >= 0) by_rank[rank] = true;
    }
    office_unlock(self->office);
}
