#include "link/ucx/transfer.h"

#include <stdlib.h>

#include "link/ucx/connection.h"
#include "link/ucx/library.h"
#include "link/ucx/memory.h"
#include "link/ucx/quarantine.h"

enum { MOST_SENDS = 4 };

typedef enum { SEND, PULL, NOTICE } purpose;

struct ucx_transfer {
    ucx_transfer *next, *next_made;
    const ucx_node *node;
    ucx_peer *peer; /* NULL when spare or abandoned */
    purpose purpose;
    void *token;
    int holds; /* UCX's requests, and the function that makes them */
    bool has_failed;
    ucx_quarantine failed_request;

    ucx_key *key;
    ucx_registration *registration; /* of a pull's target */
    union {
        unsigned char header[UCX_HEADER_CAPACITY];
        struct {
            link_ticket ticket;
            size_t offset, bytes;
            void *target;
        } pull;
    };
};

static void count(const ucx_transfer *self, int change) {
    ucx_peer *peer = self->peer;
    if (self->purpose == NOTICE) {
        peer->notices += change;
        peer->link->notices += change;
        return;
    }
    peer->transfers += change;
    if (self->purpose == SEND) peer->sends += change;
}

static ucx_transfer *begin(ucx_peer *peer, purpose what, void *token) {
    ucx_link *link = peer->link;
    ucx_transfer *self = link->spare;
    if (self) {
        link->spare = self->next;
    } else if ((self = calloc(1, sizeof *self))) {
        self->node = &link->node;
        self->next_made = link->made;
        link->made = self;
    } else {
        ucx_peer_fail(peer, "cannot be served, as this rank is out of memory");
        return NULL;
    }
    self->peer = peer;
    self->purpose = what;
    self->token = token;
    self->holds = 1;
    self->has_failed = false;
    count(self, 1);
    link->is_settled = false;
    return self;
}

/* Takes it out of the peer's accounts. */
static void settle(ucx_transfer *self) {
    ucx_peer *peer = self->peer;
    count(self, -1);
    if (self->has_failed) ucx_peer_fail_connection(peer);
    if (self->purpose == SEND && !self->has_failed) peer->packets_done++;
    if (peer->state != UCX_PEER_OPEN) ucx_peer_request_attention(peer);
    self->peer = NULL;
}

static void give_back_to_ucx(ucx_transfer *self) {
    ucx_quarantine_end(&self->failed_request);
    if (self->key) ucx.ucp_rkey_destroy(self->key);
    self->key = NULL;
}

static void end(ucx_transfer *self) {
    ucx_link *link = self->peer->link;
    settle(self);
    give_back_to_ucx(self);
    if (self->registration) ucx_registration_release(self->registration);
    self->registration = NULL;
    self->next = link->spare;
    link->spare = self;
}

static void release_hold(ucx_transfer *self) {
    if (--self->holds > 0 || !self->peer) return;
    ucx_link *link = self->peer->link;
    self->next = NULL;
    *(link->finished ? &link->last_finished->next : &link->finished) = self;
    link->last_finished = self;
}

static void on_request_done(void *request, ucx_status status, void *user) {
    ucx_transfer *self = user;
    if (status != UCX_OK) self->has_failed = true;
    if (status != UCX_OK && !self->failed_request.request) {
        ucx_quarantine_hold(&self->failed_request, request, self->node->request_bytes, status);
    } else {
        ucx.ucp_request_free(request);
    }
    release_hold(self);
}

static ucx_request_params request_for(ucx_transfer *self, uint32_t mask) {
    return (ucx_request_params){.mask = mask | UCX_REQUEST_CALLBACK | UCX_REQUEST_USER,
                                .callback = on_request_done,
                                .user = self,
                                .memory_type = UCX_MEMORY_HOST};
}

static void track(ucx_transfer *self, const void *request) {
    if (ucx_is_error(request)) {
        self->has_failed = true;
    } else if (request) {
        self->holds++;
    }
}

/* What the caller of send or pull is told, once all requests are made. */
static link_result conclude(ucx_transfer *self) {
    if (self->holds > 1) {
        self->holds--;
        return LINK_TAKEN;
    }
    end(self);
    return self->has_failed ? LINK_FAILED : LINK_DONE;
}

static link_result send_message(ucx_transfer *self, const ucx_connection *way, const packet *sent,
                                ucx_kind kind, uint32_t number) {
    const ucx_link *link = self->peer->link;
    ucx_envelope envelope = {.number = number,
                             .kind = (uint16_t)kind,
                             .sender = link->job->rank,
                             .token = self->peer->token};
    ucx_message message = ucx_wrap(sent, envelope, self->header);
    ucx_request_params params = request_for(self, UCX_REQUEST_FLAGS | UCX_REQUEST_MEMORY_TYPE);
    /* Asking for a reply makes UCX finish its own greetings first. */
    params.flags = UCX_SEND_EAGER | (kind == UCX_HELLO ? UCX_SEND_REPLY : 0);
    track(self,
          ucx.ucp_am_send_nbx(way->endpoint, UCX_MESSAGE_ID, message.header, message.header_bytes,
                              message.data, message.data_bytes, &params));
    /* A network card, unlike a kernel, forgets what a process had queued when it exits. */
    if (link->card.is_rdma && !self->has_failed) {
        params = request_for(self, 0);
        track(self, ucx.ucp_ep_flush_nbx(way->endpoint, &params));
    }
    return conclude(self);
}

link_result ucx_send(transport *base, int rank, const packet *sent, void *token) {
    ucx_peer *peer = ucx_peer_open((ucx_link *)base, rank);
    if (peer->state > UCX_PEER_OPEN) return LINK_FAILED;
    if (peer->state < UCX_PEER_OPEN || peer->sends == MOST_SENDS) return LINK_BUSY;
    ucx_transfer *self = begin(peer, SEND, token);
    if (!self) return LINK_FAILED;
    return send_message(self, peer->outgoing, sent, UCX_PACKET, peer->packets_started++);
}

void ucx_await_opening(ucx_peer *peer, const ucx_connection *way) {
    ucx_transfer *self = begin(peer, NOTICE, NULL);
    if (!self) return;
    ucx_request_params params = request_for(self, 0);
    track(self, ucx.ucp_ep_flush_nbx(way->endpoint, &params));
    conclude(self);
}

void ucx_send_hail(ucx_peer *peer, const ucx_connection *way, ucx_hail_kind kind) {
    ucx_transfer *self = begin(peer, NOTICE, NULL);
    if (!self) return;
    uint64_t tag = ucx_hail_to_tag((ucx_hail){peer->token, peer->link->job->rank, kind});
    ucx_request_params params = request_for(self, UCX_REQUEST_MEMORY_TYPE);
    track(self, ucx.ucp_tag_send_nbx(way->endpoint, self->header, 0, tag, &params));
    conclude(self);
}

void ucx_send_notice(ucx_peer *peer, const ucx_connection *way, ucx_kind kind, uint32_t number) {
    ucx_transfer *self = begin(peer, NOTICE, NULL);
    if (self) send_message(self, way, &(packet){.head = "", .head_bytes = 1}, kind, number);
}

static void start_pull(ucx_transfer *self) {
    ucx_peer *peer = self->peer;
    ucx_endpoint *endpoint = peer->outgoing->endpoint;
    uint64_t source = 0;
    const void *packed_key = NULL;
    if (!peer->link->can_pull || !ucx_read_ticket(&self->pull.ticket, self->pull.offset,
                                                  self->pull.bytes, &source, &packed_key)) {
        ucx_peer_cut(peer->link, peer->rank, "has sent a malformed ticket for its memory");
    }
    if (peer->state != UCX_PEER_OPEN ||
        ucx.ucp_ep_rkey_unpack(endpoint, packed_key, &self->key) != UCX_OK) {
        self->key = NULL;
        self->has_failed = true;
        return;
    }
    self->registration = ucx_registration_find(peer->link, self->pull.target, self->pull.bytes);
    ucx_request_params params = request_for(self, UCX_REQUEST_MEMORY_TYPE);
    if (self->registration) {
        params.mask |= UCX_REQUEST_MEMORY;
        params.memory = ucx_registration_memory(self->registration);
    }
    track(self, ucx.ucp_get_nbx(endpoint, self->pull.target, self->pull.bytes, source, self->key,
                                &params));
}

link_result ucx_pull(transport *base, int rank, const link_ticket *ticket, size_t offset,
                     void *target, size_t bytes, void *token) {
    ucx_peer *peer = ucx_peer_open((ucx_link *)base, rank);
    ucx_transfer *self = peer->state > UCX_PEER_OPEN ? NULL : begin(peer, PULL, token);
    if (!self) return LINK_FAILED;
    ucx_copy_ticket(&self->pull.ticket, ticket);
    self->pull.offset = offset;
    self->pull.bytes = bytes;
    self->pull.target = target;
    if (peer->state == UCX_PEER_OPEN) {
        start_pull(self);
        return conclude(self);
    }
    self->next = peer->waiting_pulls;
    peer->waiting_pulls = self;
    return LINK_TAKEN;
}

void ucx_start_waiting_pulls(ucx_peer *peer) {
    while (peer->waiting_pulls) {
        ucx_transfer *self = peer->waiting_pulls;
        peer->waiting_pulls = self->next;
        start_pull(self);
        release_hold(self);
    }
}

static void report(const ucx_link *link, const ucx_transfer *self) {
    if (self->purpose == NOTICE || link->is_closing) return;
    link->base.events->on_done(link->base.user, self->token, !self->has_failed);
}

void ucx_transfers_report(ucx_link *link) {
    while (link->finished) {
        ucx_transfer *self = link->finished;
        link->finished = self->next;
        end(self);
        report(link, self);
    }
}

/* The records stay out of use, since UCX may yet call back. */
void ucx_transfers_abandon(ucx_peer *peer) {
    ucx_transfers_report(peer->link);
    for (ucx_transfer *self = peer->link->made; self; self = self->next_made) {
        if (self->peer != peer) continue;
        self->has_failed = true;
        settle(self);
        report(peer->link, self);
    }
}

void ucx_transfers_give_back(ucx_link *link) {
    for (ucx_transfer *self = link->made; self; self = self->next_made) give_back_to_ucx(self);
}

void ucx_transfers_free(ucx_link *link) {
    while (link->made) {
        ucx_transfer *self = link->made;
        link->made = self->next_made;
        free(self);
    }
}
