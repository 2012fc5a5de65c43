/* Receives: matching them with messages, and fetching the data. */
#include <string.h>

#include "base/numbers.h"
#include "link/post/office.h"

enum { PULLS_IN_FLIGHT = 4 };

/* A letter or an offer, wherever it lies. */
typedef struct message {
    const envelope *outside;
    const char *note, *body;
    size_t note_bytes, body_bytes;
} message;

static message message_of(const arrival *kept) {
    return (message){&kept->outside, kept->bytes, kept->bytes + kept->note_bytes, kept->note_bytes,
                     kept->body_bytes};
}

static bool fits(const request *posted, const envelope *outside) {
    return posted->outside.line == outside->line &&
           (posted->outside.tag == outside->tag ||
            (posted->outside.tag == POST_ANY_TAG && outside->tag != POST_PRIVATE_TAG));
}

static void answer(post_office *office, int peer, envelope_kind kind, uint64_t key) {
    notice_queue(office, peer, (envelope){.kind = kind, .key = key}, NULL, 0);
}

/* The credit travels with the next packet. Only a one-way stream needs a packet for it. */
static void consume_letter(post_office *office, correspondent *other, size_t bytes) {
    other->consumed += letter_cost(bytes);
    if (other->consumed - other->reported < office->window / 2) return;
    other->reported = other->consumed;
    answer(office, other->peer, ENVELOPE_CREDIT, 0);
}

static void turn_down(post_office *office, correspondent *other, const envelope *outside) {
    if (outside->kind == ENVELOPE_LETTER) {
        consume_letter(office, other, outside->bytes);
    } else {
        answer(office, other->peer, ENVELOPE_DECLINE, outside->key);
    }
}

static void await_body(post_office *office, correspondent *other, request *self,
                       const envelope *outside) {
    self->bytes = outside->bytes;
    self->outside.key = outside->key;
    list_move(&other->fetching, &self->node);
    request_moved(office, self);
}

static void accept_offer(post_office *office, correspondent *other, request *self, message offer) {
    await_body(office, other, self, offer.outside);
    bool has_ticket = offer.body_bytes > 0 && self->bytes > 0;
    link_ticket *ticket = has_ticket ? pool_take(&office->pool, sizeof *ticket) : NULL;
    self->owned = ticket;
    if (!ticket) {
        answer(office, other->peer, ENVELOPE_ACCEPT, self->outside.key);
        return;
    }
    list_move(&other->pulls, &self->node);
    ticket->length = offer.body_bytes;
    memcpy(ticket->bytes, offer.body, offer.body_bytes);
    sending_wake(office, other);
}

static bool has_room(const request *self, const envelope *outside) {
    return self->filled ? outside->bytes <= self->bytes : outside->bytes == self->bytes;
}

/* Tells the receive which message it gets. False if that is malformed. */
static bool match(post_office *office, correspondent *other, request *self, message found) {
    const envelope *outside = found.outside;
    const team *ranks = self->line->team;
    if (outside->rank < 0 || outside->rank >= ranks->size ||
        ranks->job_ranks[outside->rank] != other->peer) {
        office_give_up(office, other, LINK_MALFORMED);
        return false;
    }
    self->rank = outside->rank;
    self->peer = other->peer;
    receipt *filled = self->filled;
    if (filled) {
        filled->rank = outside->rank;
        filled->tag = outside->tag;
        filled->bytes = outside->bytes;
        filled->note_bytes = size_min(found.note_bytes, filled->note_capacity);
        if (filled->note_bytes) memcpy(filled->note, found.note, filled->note_bytes);
    }
    return true;
}

static void deliver(post_office *office, correspondent *other, request *self, message found) {
    const envelope *outside = found.outside;
    if (!match(office, other, self, found)) return;
    if (!has_room(self, outside)) {
        turn_down(office, other, outside);
        request_end(office, self, !self->filled);
    } else if (outside->kind == ENVELOPE_LETTER) {
        if (found.body_bytes)
            kernels_copy(office->kernels, self->data, found.body, found.body_bytes);
        consume_letter(office, other, found.body_bytes);
        request_end(office, self, false);
    } else if (line_is_gone(self->line, other->peer)) {
        request_end(office, self, true);
    } else {
        accept_offer(office, other, self, found);
    }
}

static request *first_fitting(list *queue, const envelope *outside) {
    LIST_EACH(node, queue) {
        request *posted = LIST_OWNER(node, request, node);
        if (fits(posted, outside)) return posted;
    }
    return NULL;
}

/* Until it matches, a receive's key is its place in the order of posting. */
static request *oldest_fitting(post_office *office, correspondent *other, const envelope *outside) {
    request *named = first_fitting(&other->posted, outside);
    request *any = first_fitting(&office->wildcards, outside);
    return named && (!any || named->outside.key < any->outside.key) ? named : any;
}

static message message_in(const envelope *outside, const packet *arrived) {
    return (message){outside, (const char *)arrived->head + sizeof *outside, arrived->body,
                     arrived->head_bytes - sizeof *outside, arrived->body_bytes};
}

/* A letter whose receive is posted goes on as if it had been offered, with its body as one part. */
static void start_landing(post_office *office, correspondent *other, message coming) {
    const envelope *outside = coming.outside;
    request *self = oldest_fitting(office, other, outside);
    if (!self || coming.body_bytes != outside->bytes || !has_room(self, outside) ||
        !match(office, other, self, coming)) {
        return;
    }
    await_body(office, other, self, outside);
    other->is_letter_landing = true;
}

void *receiving_find_place(post_office *office, correspondent *other, const envelope *outside,
                           const packet *coming) {
    if (outside->kind == ENVELOPE_LETTER && !other->is_letter_landing)
        start_landing(office, other, message_in(outside, coming));
    if (outside->kind != ENVELOPE_PART && !other->is_letter_landing) return NULL;
    request *self = request_find(&other->fetching, outside->key);
    return self && coming->body_bytes <= self->bytes - self->moved ? self->data + self->moved
                                                                   : NULL;
}

static void keep(post_office *office, correspondent *other, message found) {
    arrival *kept = pool_take(&office->pool, sizeof *kept + found.note_bytes + found.body_bytes);
    if (!kept) {
        office_give_up_for_memory(office, other);
        return;
    }
    *kept = (arrival){
        .outside = *found.outside, .note_bytes = found.note_bytes, .body_bytes = found.body_bytes};
    memcpy(kept->bytes, found.note, found.note_bytes);
    if (found.body_bytes) memcpy(kept->bytes + found.note_bytes, found.body, found.body_bytes);
    list_append(&other->unexpected, &kept->node);
}

void receiving_hear_message(post_office *office, correspondent *other, const envelope *outside,
                            const packet *arrived) {
    if (other->is_letter_landing) {
        other->is_letter_landing = false;
        consume_letter(office, other, outside->bytes);
        receiving_hear_part(office, other, outside, arrived);
        return;
    }
    const message found = message_in(outside, arrived);
    if (outside->kind == ENVELOPE_LETTER ? found.body_bytes != outside->bytes
                                         : found.body_bytes > LINK_TICKET_BYTES) {
        office_give_up(office, other, LINK_MALFORMED);
        return;
    }
    request *oldest = oldest_fitting(office, other, outside);
    if (oldest) {
        deliver(office, other, oldest, found);
        return;
    }
    const line *on = line_find(office, outside->line);
    if (!on || !on->own_unserved) {
        keep(office, other, found);
    } else if (outside->kind == ENVELOPE_LETTER) {
        consume_letter(office, other, outside->bytes);
    } else {
        line_tell_departure(on, other->peer);
    }
}

void receiving_hear_part(post_office *office, correspondent *other, const envelope *outside,
                         const packet *arrived) {
    request *self = request_find(&other->fetching, outside->key);
    if (!self) return; /* it was cancelled */
    if (arrived->body_bytes > self->bytes - self->moved) {
        office_give_up(office, other, LINK_MALFORMED);
        return;
    }
    if (arrived->body_bytes && arrived->body != self->data + self->moved)
        kernels_copy(office->kernels, self->data + self->moved, arrived->body, arrived->body_bytes);
    self->moved += arrived->body_bytes;
    request_moved(office, self);
    if (self->moved == self->bytes) request_end(office, self, false);
}

void receiving_end_pull(post_office *office, request *self) {
    if (self->moved < self->bytes || self->in_link > 0) return;
    list_move(&office->correspondents[self->peer].fetching, &self->node);
    answer(office, self->peer, ENVELOPE_PULLED, self->outside.key);
}

void receiving_pull(post_office *office, correspondent *other) {
    LIST_EACH(node, &other->pulls) {
        request *self = LIST_OWNER(node, request, node);
        if (self->moved == self->bytes) continue;
        if (self->in_link >= PULLS_IN_FLIGHT) return;
        size_t bytes = size_min(self->bytes - self->moved, other->link->pull_limit);
        link_result result =
            other->link->functions->pull(other->link, other->peer, self->owned, self->moved,
                                         self->data + self->moved, bytes, self);
        if (result == LINK_FAILED) return;
        if (result == LINK_TAKEN) {
            self->in_link++;
            other->in_link++;
            office->in_link++;
        }
        self->moved += bytes;
        if (other->link == office->far) office->traffic.received += bytes;
        request_moved(office, self);
        receiving_end_pull(office, self);
        return; /* one piece a turn */
    }
}

static bool take_unexpected(post_office *office, correspondent *other, request *self) {
    if (!other->link) return false;
    LIST_EACH(node, &other->unexpected) {
        arrival *kept = LIST_OWNER(node, arrival, node);
        if (!fits(self, &kept->outside)) continue;
        list_remove(node);
        list_append(&other->posted, &self->node); /* where it stays if the message is malformed */
        deliver(office, other, self, message_of(kept));
        pool_give(&office->pool, kept);
        return true;
    }
    return false;
}

static void post_named(post_office *office, request *self) {
    correspondent *other = office_contact(office, self->peer);
    if (take_unexpected(office, other, self)) return;
    if (line_is_gone(self->line, self->peer)) {
        request_end(office, self, true);
    } else {
        list_append(&other->posted, &self->node);
    }
}

/* Senders take turns, so that a busy one does not starve the others. */
static void post_wildcard(post_office *office, request *self) {
    const team *ranks = self->line->team;
    for (int i = 0; i < ranks->size; i++) {
        office->next_sender = (office->next_sender + 1) % ranks->size;
        correspondent *other = &office->correspondents[ranks->job_ranks[office->next_sender]];
        if (take_unexpected(office, other, self)) return;
    }
    list_append(&office->wildcards, &self->node);
}

void line_receive(line *self, batch *follower, int from, uint64_t tag, void *data, size_t room,
                  receipt *filled) {
    post_office *office = self->office;
    office_lock(office);
    request *made = request_begin(self, follower, ROLE_RECEIVE, from);
    if (made) {
        made->outside = (envelope){.line = self->id, .tag = tag, .key = ++office->serial};
        made->data = data;
        made->bytes = room;
        made->filled = filled;
        (from == POST_ANY_RANK ? post_wildcard : post_named)(office, made);
    }
    office_unlock(office);
}

void receiving_drop_unexpected(line *closing) {
    post_office *office = closing->office;
    for (int rank = 0; rank < closing->team->size; rank++) {
        correspondent *other = &office->correspondents[closing->team->job_ranks[rank]];
        if (!other->link) continue;
        LIST_EACH(node, &other->unexpected) {
            arrival *kept = LIST_OWNER(node, arrival, node);
            if (kept->outside.line != closing->id) continue;
            if (kept->outside.kind == ENVELOPE_LETTER) {
                consume_letter(office, other, kept->outside.bytes);
            }
            list_remove(node);
            pool_give(&office->pool, kept);
        }
    }
}
