#include "link/ucx/connection.h"

#include <errno.h>

#include "base/text.h"
#include "link/ucx/library.h"
#include "link/ucx/transfer.h"
#include "link/ucx/ucx_log.h"

/* Where the end of a connection does not show that nothing more will come. */
#define QUIET_SECONDS 2.0

static const char unreachable[] = LINK_UNREACHABLE; /* known by its address */
static const char refused_here[] = "cannot be reached, as UCX could not open a connection";

static const char no_descriptors[] = "cannot be reached, as this rank has no descriptor left for "
                                     "UCX. Raise the limit on open files (ulimit -n).";
static const char no_memory[] = "cannot be reached, as this rank has no memory left for UCX. Free "
                                "some, or raise the limit (ulimit -v, or the container's).";

static ucx_peer *get_peer(ucx_link *link, int rank) {
    ucx_peer *self = &link->peers[rank];
    if (self->link) return self;
    bool is_lower = link->job->rank < rank;
    *self = (ucx_peer){.link = link,
                       .rank = rank,
                       .token = ucx_card_of(&link->job->members[rank]).token,
                       .outgoing = &self->connections[!is_lower],
                       .incoming = &self->connections[is_lower],
                       .next_used = link->used};
    link->used = self;
    return self;
}

void ucx_peer_request_attention(ucx_peer *self) {
    if (self->needs_attention) return;
    self->needs_attention = true;
    self->next_in_need = self->link->in_need;
    self->link->in_need = self;
    ucx_link_stir(self->link);
}

ucx_peer *ucx_peer_open(ucx_link *link, int rank) {
    ucx_peer *self = get_peer(link, rank);
    if (self->state == UCX_PEER_UNUSED) {
        self->state = UCX_PEER_OPENING;
        ucx_peer_request_attention(self);
    }
    return self;
}

void ucx_peer_fail(ucx_peer *self, const char *why) {
    if (self->state < UCX_PEER_FAILING) {
        self->state = UCX_PEER_FAILING;
        self->why = why;
    }
    ucx_peer_request_attention(self);
}

static bool has_heard_hellos(const ucx_peer *self) {
    return self->incoming->has_heard_hello && self->outgoing->has_heard_hello;
}

void ucx_peer_fail_connection(ucx_peer *self) {
    ucx_peer_fail(self, has_heard_hellos(self) ? LINK_BROKEN : unreachable);
}

ucx_peer *ucx_peer_cut(ucx_link *link, int rank, const char *why) {
    ucx_peer *self = get_peer(link, rank);
    if (self->state == UCX_PEER_LOST) return self;
    self->state = UCX_PEER_DRAINED;
    self->why = why;
    self->was_cut = true;
    ucx_peer_request_attention(self);
    return self;
}

static void on_error(void *user, ucx_endpoint *endpoint, ucx_status status) {
    (void)status;
    ucx_peer *self = user;
    for (int i = 0; i < UCX_CONNECTIONS; i++) {
        if (self->connections[i].endpoint == endpoint) self->connections[i].has_failed = true;
    }
    ucx_peer_fail_connection(self);
}

static void open_connection(ucx_peer *self, ucx_connection *opening) {
    ucx_link *link = self->link;
    ucx_endpoint_params params = {.mask = UCX_ENDPOINT_ADDRESS | UCX_ENDPOINT_ERROR_MODE |
                                          UCX_ENDPOINT_ERROR_HANDLER,
                                  .address = ucx_worker_address_of(&link->job->members[self->rank]),
                                  .error_mode = UCX_ERRORS_OF_PEER,
                                  .on_error = on_error,
                                  .user = self};
    link->has_new_sockets = true;
    if (ucx.ucp_ep_create(link->node.worker, &params, &opening->endpoint) != UCX_OK) {
        opening->endpoint = NULL;
        opening->has_failed = true;
        ucx_peer_fail(self, refused_here);
    }
}

static bool is_usable(const ucx_connection *way) { return way->endpoint && !way->has_failed; }

/* Nothing may be queued on a socket that is opening. If both ranks dial at once, UCX would write it
 * while it handles the other socket, and abort if that write failed. */
static void dial(ucx_peer *self) {
    self->has_dialled = true;
    for (int i = 0; i < UCX_CONNECTIONS; i++) {
        ucx_connection *way = &self->connections[i];
        open_connection(self, way);
        if (!is_usable(way)) return;
        ucx_await_opening(self, way);
    }
}

static void on_closed(void *request, ucx_status status, void *user) {
    (void)status;
    ((ucx_link *)user)->closes--;
    ucx.ucp_request_free(request);
}

static void close_connection(ucx_peer *self, ucx_connection *closing) {
    ucx_endpoint *endpoint = closing->endpoint;
    if (!endpoint) return;
    closing->endpoint = NULL;
    ucx_request_params params = {.mask =
                                     UCX_REQUEST_CALLBACK | UCX_REQUEST_USER | UCX_REQUEST_FLAGS,
                                 .flags = UCX_CLOSE_FORCE,
                                 .callback = on_closed,
                                 .user = self->link};
    void *request = ucx.ucp_ep_close_nbx(endpoint, &params);
    if (request && !ucx_is_error(request)) self->link->closes++;
}

void ucx_peer_close(ucx_peer *self) {
    for (int i = 0; i < UCX_CONNECTIONS; i++) close_connection(self, &self->connections[i]);
    ucx_inbox_clear(&self->inbox);
}

void ucx_peer_say_farewell(ucx_peer *self) {
    bool is_open = self->has_sent_hails || (self->has_dialled && self->notices == 0);
    if (self->has_sent_farewell || !is_open) return;
    self->has_sent_farewell = true;
    /* Against the flow, where no packet can be in its way. */
    if (!is_usable(self->incoming)) return;
    if (self->has_sent_hellos) {
        ucx_send_notice(self, self->incoming, UCX_FAREWELL, self->packets_done);
    } else {
        ucx_send_hail(self, self->incoming, UCX_HAIL_FAREWELL);
    }
}

static void continue_opening(ucx_peer *self) {
    if (!self->has_dialled) dial(self);
    if (self->state != UCX_PEER_OPENING || self->notices > 0) return;
    if (!self->has_sent_hails) {
        self->has_sent_hails = true;
        for (int i = 0; i < UCX_CONNECTIONS; i++)
            ucx_send_hail(self, &self->connections[i], (ucx_hail_kind)i);
        ucx_peer_request_attention(self);
    } else if (self->has_sent_hellos) {
        if (has_heard_hellos(self)) self->state = UCX_PEER_OPEN;
    } else if (self->incoming->has_heard_hail && self->outgoing->has_heard_hail) {
        self->has_sent_hellos = true;
        for (uint32_t i = 0; i < UCX_CONNECTIONS; i++) {
            ucx_send_notice(self, &self->connections[i], UCX_HELLO, i);
        }
        ucx_peer_request_attention(self); /* its own may have come already */
    }
}

static bool is_drained(const ucx_peer *self) {
    if (!self->has_sent_hellos) return true; /* it sends only after those */
    if (self->has_heard_farewell) {
        if ((int32_t)(self->inbox.delivered - self->farewell_count) >= 0) return true;
    }
    /* With a choice of paths, the two ends of a connection need not share a socket. */
    const ucx_link *link = self->link;
    bool shows_end =
        link->card.has_one_path && ucx_card_of(&link->job->members[self->rank]).has_one_path;
    return (shows_end && self->incoming->has_failed) || self->quiet_seconds >= QUIET_SECONDS;
}

static void note_shortage(ucx_link *link) {
    int error = ucx_log_find_shortage(&link->shortages_seen);
    if (error && link->shortage != no_memory)
        link->shortage = error == EMFILE ? no_descriptors : no_memory;
}

void ucx_peers_check_shortage(ucx_link *link) {
    note_shortage(link);
    for (ucx_peer *self = link->used; self && link->shortage; self = self->next_used) {
        bool is_stuck = link->shortage == no_memory ? self->state < UCX_PEER_DRAINED
                                                    : self->state == UCX_PEER_OPENING;
        if (is_stuck) ucx_peer_cut(link, self->rank, link->shortage);
    }
}

static void report_loss(ucx_peer *self) {
    note_shortage(self->link);
    if (self->link->shortage && !has_heard_hellos(self)) self->why = self->link->shortage;
    char why[512];
    text_copy(why, sizeof why, self->why);
    if (self->why == refused_here) ucx_log_append_to(why, sizeof why);
    self->state = UCX_PEER_LOST;
    ucx_inbox_clear(&self->inbox);
    link_loss how = self->why == unreachable ? LOSS_UNKNOWN : LOSS_ABRUPT;
    if (self->has_heard_farewell && !self->was_cut) how = LOSS_ORDERLY;
    self->link->base.events->on_lost(self->link->base.user, self->rank, how, why);
}

/* Not while the peer's greeting may still come: UCX would answer that on a new socket. */
static void close_if_safe(ucx_peer *self, ucx_connection *way) {
    if (way->has_failed || way->has_heard_hello) close_connection(self, way);
}

static void wind_down(ucx_peer *self) {
    if (self->was_cut) {
        bool is_called = self->incoming->has_heard_hail || self->outgoing->has_heard_hail;
        if (!self->has_dialled && is_called) dial(self);
        ucx_peer_say_farewell(self);
    }
    /* Closing is the only way to get memory back from UCX. An idle connection stays open: UCX would
     * wait for room in the socket, to announce the end. */
    if (self->transfers > 0 || self->outgoing->has_failed) close_if_safe(self, self->outgoing);
    if (self->state == UCX_PEER_FAILING && is_drained(self)) self->state = UCX_PEER_DRAINED;
    if (self->state == UCX_PEER_FAILING) return;
    if (!self->was_cut || self->incoming->has_failed) close_if_safe(self, self->incoming);
    if (self->state == UCX_PEER_DRAINED && self->transfers == 0) report_loss(self);
}

void ucx_peers_attend(ucx_link *link) {
    while (link->in_need) {
        ucx_peer *self = link->in_need;
        link->in_need = self->next_in_need;
        self->needs_attention = false;
        if (self->state == UCX_PEER_OPENING) continue_opening(self);
        if (self->state >= UCX_PEER_OPEN) ucx_start_waiting_pulls(self);
        if (self->state >= UCX_PEER_FAILING) wind_down(self);
    }
}

void ucx_peers_age(ucx_link *link, double seconds) {
    for (ucx_peer *self = link->used; self; self = self->next_used) {
        if (self->state != UCX_PEER_FAILING) continue;
        bool is_quiet = self->last_delivered == self->inbox.delivered;
        self->quiet_seconds = is_quiet ? self->quiet_seconds + seconds : 0;
        self->last_delivered = self->inbox.delivered;
        ucx_peer_request_attention(self);
    }
}

static bool receive_packet(ucx_peer *self, const ucx_message *message,
                           const ucx_envelope *envelope) {
    if (self->state >= UCX_PEER_DRAINED) return true;
    if (self->state == UCX_PEER_FAILING) ucx_peer_request_attention(self);
    const transport *link = &self->link->base;
    packet arrived;
    return self->has_sent_hellos && ucx_unwrap(message, envelope, link->packet_limit, &arrived) &&
           ucx_inbox_accept(&self->inbox, link, self->rank, envelope->number, &arrived);
}

static void hear_farewell(ucx_peer *self, uint32_t packets_sent) {
    self->has_heard_farewell = true;
    self->farewell_count = packets_sent;
    ucx_peer_fail(self, LINK_HAS_LEFT);
}

static bool receive_notice(ucx_peer *self, const ucx_envelope *envelope) {
    if (envelope->kind == UCX_HELLO && envelope->number < UCX_CONNECTIONS) {
        self->connections[envelope->number].has_heard_hello = true;
        ucx_peer_request_attention(self);
        return true;
    }
    if (envelope->kind == UCX_FAREWELL) hear_farewell(self, envelope->number);
    return envelope->kind == UCX_FAREWELL;
}

static bool is_from_peer(const ucx_link *link, uint32_t token, int32_t sender) {
    return !link->is_closing && token == link->card.token && sender >= 0 &&
           sender < link->job->size && sender != link->job->rank;
}

void ucx_on_hail(ucx_link *link, ucx_hail hail) {
    if (!is_from_peer(link, hail.token, hail.sender)) return;
    ucx_peer *self = get_peer(link, hail.sender);
    link->has_new_sockets = true;
    if (hail.kind == UCX_HAIL_FAREWELL) {
        hear_farewell(self, 0);
    } else if (hail.kind <= UCX_HAIL_SECOND) {
        self->connections[hail.kind].has_heard_hail = true;
        ucx_peer_request_attention(ucx_peer_open(link, self->rank));
    }
}

ucx_status ucx_on_message(void *user, const void *header, size_t header_bytes, void *data,
                          size_t data_bytes, const struct ucp_am_recv_param *details) {
    (void)details;
    ucx_link *link = user;
    ucx_message message = {header, header_bytes, data, data_bytes};
    ucx_envelope envelope;
    if (!ucx_read_envelope(&message, &envelope) ||
        !is_from_peer(link, envelope.token, envelope.sender)) {
        return UCX_OK;
    }
    ucx_peer *self = get_peer(link, envelope.sender);
    bool is_sound = envelope.kind == UCX_PACKET ? receive_packet(self, &message, &envelope)
                                                : receive_notice(self, &envelope);
    if (!is_sound) ucx_peer_cut(link, self->rank, LINK_MALFORMED);
    return UCX_OK;
}
