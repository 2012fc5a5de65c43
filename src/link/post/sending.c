/* Sends and notices, and handing their packets to the links. */
#include <string.h>

#include "base/numbers.h"
#include "link/post/office.h"

/* For one rank in one turn, so that the lock is never held for long. */
#define BYTES_PER_TURN (512 * KIB)

void sending_wake(post_office *office, correspondent *other) {
    if (list_is_empty(&other->in_busy)) list_append(&office->busy, &other->in_busy);
}

request *notice_queue(post_office *office, int peer, envelope outside, const void *body,
                      size_t bytes) {
    correspondent *other = office_contact(office, peer);
    if (other->is_lost || other->trouble) return NULL;
    request *self = pool_take(&office->pool, sizeof *self);
    char *copy = bytes ? pool_take(&office->pool, bytes) : NULL;
    if (!self || (bytes && !copy)) {
        pool_give(&office->pool, self);
        pool_give(&office->pool, copy);
        office_give_up_for_memory(office, other);
        return NULL;
    }
    if (bytes) memcpy(copy, body, bytes);
    *self = (request){.role = ROLE_NOTICE,
                      .outside = outside,
                      .peer = peer,
                      .data = copy,
                      .bytes = bytes,
                      .owned = copy};
    list_append(&other->outbox, &self->node);
    sending_wake(office, other);
    return self;
}

/* True if the link has the packet. */
static bool transmit(post_office *office, correspondent *other, request *self, envelope_kind kind,
                     const void *body, size_t bytes) {
    char head[LINK_HEAD_BYTES];
    self->outside.kind = kind;
    self->outside.consumed = other->consumed;
    memcpy(head, &self->outside, sizeof self->outside);
    size_t note_bytes = kind <= ENVELOPE_OFFER ? self->note_bytes : 0;
    if (note_bytes) memcpy(head + sizeof self->outside, self->note, note_bytes);
    const packet sent = {head, sizeof self->outside + note_bytes, body, bytes};

    link_result result = other->link->functions->send(other->link, other->peer, &sent, self);
    if (result != LINK_DONE && result != LINK_TAKEN) return false;
    if (result == LINK_TAKEN) {
        self->in_link++;
        other->in_link++;
        office->in_link++;
    }
    other->reported = other->consumed;
    other->is_written_to = true;
    if (other->link == office->far) office->traffic.sent += sent.head_bytes + bytes;
    request_moved(office, self);
    return true;
}

static void try_to_expose(post_office *office, correspondent *other, request *self) {
    link_ticket ticket;
    if (self->exposure || other->peer == office->job->rank ||
        !other->link->functions->expose(other->link, self->data, self->bytes, &ticket,
                                        &self->exposure)) {
        return;
    }
    self->owned = pool_take(&office->pool, sizeof ticket);
    if (self->owned) *(link_ticket *)self->owned = ticket;
}

static bool start_send(post_office *office, correspondent *other, request *self) {
    uint64_t cost = letter_cost(self->bytes);
    if (self->bytes <= other->link->packet_limit &&
        other->spent - other->credited + cost <= office->window) {
        if (!transmit(office, other, self, ENVELOPE_LETTER, self->data, self->bytes)) return false;
        other->spent += cost;
        request_end(office, self, false);
        return true;
    }
    if (self->bytes > 0) try_to_expose(office, other, self);
    const link_ticket *ticket = self->owned;
    if (!transmit(office, other, self, ENVELOPE_OFFER, ticket ? ticket->bytes : NULL,
                  ticket ? ticket->length : 0)) {
        return false;
    }
    list_move(&other->offered, &self->node);
    return true;
}

/* False if the link is busy. */
static bool empty_outbox(post_office *office, correspondent *other) {
    while (!list_is_empty(&other->outbox)) {
        request *self = LIST_OWNER(other->outbox.next, request, node);
        if (self->role == ROLE_SEND && self->outside.kind != ENVELOPE_CONFIRM) {
            if (!start_send(office, other, self)) return false;
            continue;
        }
        size_t bytes = self->role == ROLE_NOTICE ? self->bytes : 0;
        if (!transmit(office, other, self, self->outside.kind, self->data, bytes)) return false;
        request_end(office, self, false);
    }
    return true;
}

static void stream(post_office *office, correspondent *other) {
    for (size_t sent = 0; sent < BYTES_PER_TURN && !list_is_empty(&other->streams);) {
        request *self = LIST_OWNER(other->streams.next, request, node);
        size_t bytes = size_min(self->bytes - self->moved, other->link->packet_limit);
        const char *part = bytes ? self->data + self->moved : NULL;
        if (!transmit(office, other, self, ENVELOPE_PART, part, bytes)) return;
        sent += bytes;
        self->moved += bytes;
        if (self->moved == self->bytes) request_end(office, self, false);
    }
}

static void flush_one(post_office *office, correspondent *other) {
    receiving_pull(office, other);
    if (empty_outbox(office, other)) stream(office, other);
    if (list_is_empty(&other->outbox) && list_is_empty(&other->streams) &&
        list_is_empty(&other->pulls)) {
        list_remove(&other->in_busy);
    }
}

void sending_flush(post_office *office) {
    LIST_EACH(node, &office->busy) flush_one(office, LIST_OWNER(node, correspondent, in_busy));
}

void sending_hear_answer(post_office *office, correspondent *other, const envelope *outside) {
    request *self = request_find(&other->offered, outside->key);
    if (!self) return; /* it was cancelled */
    request_moved(office, self);
    if (outside->kind == ENVELOPE_DECLINE) {
        request_end(office, self, false);
        return;
    }
    if (outside->kind == ENVELOPE_PULLED) {
        if (other->link == office->far) office->traffic.sent += self->bytes;
        self->outside.kind = ENVELOPE_CONFIRM;
    }
    list_move(outside->kind == ENVELOPE_PULLED ? &other->outbox : &other->streams, &self->node);
    sending_wake(office, other);
}

void line_send(line *self, batch *follower, int to, uint64_t tag, letter sent) {
    post_office *office = self->office;
    office_lock(office);
    request *made = request_begin(self, follower, ROLE_SEND, to);
    if (made && line_is_gone(self, made->peer)) {
        request_end(office, made, true);
    } else if (made) {
        made->outside = (envelope){.rank = self->team->rank,
                                   .line = self->id,
                                   .tag = tag,
                                   .bytes = sent.bytes,
                                   .key = ++office->serial};
        made->data = (char *)sent.data;
        made->bytes = sent.bytes;
        made->note = sent.note;
        made->note_bytes = sent.note_bytes;
        correspondent *other = office_contact(office, made->peer);
        list_append(&other->outbox, &made->node);
        if (!empty_outbox(office, other)) sending_wake(office, other);
    }
    office_unlock(office);
}
