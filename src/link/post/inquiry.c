/* A rank that is stuck asks those that it waits for. They answer, also when idle, that they have
 * left, that they are the cause, or for whom they wait in turn. So a timeout names the rank at the
 * end of the chain, and no rank has to watch all the others. */
#include "base/clock.h"
#include "link/post/office.h"

/* A rank that has not answered by then is not running. */
#define SECONDS_TO_ANSWER (5 * CLOCK_TICK)

static void ask(line *self, int peer) {
    correspondent *other = office_contact(self->office, peer);
    other->inquired_in = self->office->serial;
    notice_queue(self->office, peer, (envelope){.kind = ENVELOPE_INQUIRY, .line = self->id}, NULL,
                 0);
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
        if (list_is_empty(&office_contact(self->office, peer)->outbox)) ask(self, peer);
        probe(self->office, peer);
        return;
    }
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

void inquiry_answer(post_office *office, int peer, const envelope *outside) {
    line *on = line_find(office, outside->line);
    if (on && on->own_unserved) {
        line_tell_departure(on, peer);
        return;
    }
    envelope state = {.kind = ENVELOPE_STATE, .rank = BLAME_SELF, .line = outside->line};
    if (on) {
        LIST_EACH(node, &on->requests) {
            state.rank = LIST_OWNER(node, request, in_line)->blamed;
            if (state.rank >= 0) break;
        }
    }
    notice_queue(office, peer, state, NULL, 0);
}

void inquiry_hear_state(post_office *office, int peer, const envelope *outside) {
    line *on = line_find(office, outside->line);
    if (!on || !on->team) return;
    LIST_EACH(node, &on->requests) {
        request *each = LIST_OWNER(node, request, in_line);
        if (each->peer != peer) continue;
        each->asked_at = 0;
        each->blamed = outside->rank == BLAME_SELF ? each->rank : outside->rank;
        if (each->blamed >= on->team->size || each->blamed == on->team->rank) {
            each->blamed = BLAME_UNKNOWN;
        }
    }
}

void line_find_late(line *self, bool *by_rank) {
    office_lock(self->office);
    bool knows_any = false;
    LIST_EACH(node, &self->requests) knows_any |= LIST_OWNER(node, request, in_line)->blamed >= 0;
    for (int rank = 0; rank < self->team->size; rank++) by_rank[rank] = false;
    LIST_EACH(node, &self->requests) {
        const request *each = LIST_OWNER(node, request, in_line);
        int rank = knows_any ? each->blamed : each->rank;
        if (rank >= 0) by_rank[rank] = true;
    }
    office_unlock(self->office);
}
