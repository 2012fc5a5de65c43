#include "link/tcp/tcp_link.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/status.h"
#include "link/tcp/state.h"

enum {
    EVENTS_PER_TURN = 32,
    SPARE_GUESTS = 32,
    /* So few sockets are read without asking epoll, which is then only for new callers. While no
     * thread sleeps they even leave it: telling it of a packet is a twentieth of a small call. */
    MOST_READ_BLINDLY = 4,
    TURNS_BETWEEN_POLLS = 64,
    TURNS_BEFORE_UNWATCHING = 256,
};

static bool reads_blindly(const tcp_link *self) { return self->open_count <= MOST_READ_BLINDLY; }

static void set_unwatched(tcp_link *self, bool is_unwatched) {
    if (!is_unwatched && !self->has_unwatched) return;
    self->has_unwatched = is_unwatched;
    LIST_EACH(node, &self->open) {
        tcp_peer_watch(LIST_OWNER(node, tcp_peer, in_open), is_unwatched ? 0 : EPOLLIN);
    }
}

static void serve_peer(tcp_peer *peer, uint32_t events) {
    if (peer->state == TCP_PEER_OPEN) {
        if (events != EPOLLOUT && !reads_blindly(peer->link)) tcp_read(peer);
    } else if (peer->state < TCP_PEER_OPEN) {
        tcp_continue_call(peer);
    }
}

static void poll_all(tcp_link *self) {
    struct epoll_event events[EVENTS_PER_TURN];
    int count = epoll_wait(self->poll_fd, events, EVENTS_PER_TURN, 0);
    for (int i = 0; i < count; i++) {
        tcp_source source = (tcp_source)(events[i].data.u64 >> 32);
        int index = (int)(uint32_t)events[i].data.u64;
        if (source == TCP_LISTENER) tcp_listeners_accept(self, index);
        if (source == TCP_GUEST) tcp_hear_guest(self, &self->guests[index].caller);
        if (source == TCP_PEER) serve_peer(&self->peers[index], events[i].events);
    }
    self->turns_to_poll = TURNS_BETWEEN_POLLS;
}

static bool progress(transport *base) {
    tcp_link *self = (tcp_link *)base;
    self->has_moved = false;
    if (!reads_blindly(self)) set_unwatched(self, false);
    if (!reads_blindly(self) || self->opening_count > 0 || self->turns_to_poll-- == 0)
        poll_all(self);
    if (reads_blindly(self)) {
        if (++self->turns_awake == TURNS_BEFORE_UNWATCHING) set_unwatched(self, true);
        LIST_EACH(node, &self->open) tcp_read(LIST_OWNER(node, tcp_peer, in_open));
    }
    LIST_EACH(node, &self->writing) tcp_write(LIST_OWNER(node, tcp_peer, in_writing));
    tcp_peers_report_ends(self);
    return self->has_moved;
}

static bool arm(transport *base) {
    tcp_link *self = (tcp_link *)base;
    set_unwatched(self, false);
    LIST_EACH(node, &self->writing) tcp_watch_output(LIST_OWNER(node, tcp_peer, in_writing));
    if (!list_is_empty(&self->ending)) return false;
    self->turns_to_poll = self->turns_awake = 0;
    waker_arm(&self->waker);
    return true;
}

static void probe(transport *base, int rank) {
    tcp_link *self = (tcp_link *)base;
    /* Only a connection shows the death of a rank that has never sent anything. */
    if (rank >= 0) {
        tcp_call(self, rank);
    } else {
        tcp_listeners_resume(self);
        if (self->opening_count > 0) {
            double now = clock_now();
            LIST_EACH(node, &self->used) {
                tcp_check_call(LIST_OWNER(node, tcp_peer, in_used), now);
            }
        }
    }
    self->turns_to_poll = 0;
    tcp_peers_report_ends(self);
}

static bool has_all_arrived(transport *base) {
    bool awaits_any = false;
    LIST_EACH(node, &((tcp_link *)base)->open) {
        awaits_any |= tcp_awaits_acknowledgement(LIST_OWNER(node, tcp_peer, in_open));
    }
    return !awaits_any;
}

static void cut(transport *base, int rank, const char *why) {
    tcp_peer *peer = tcp_peer_at((tcp_link *)base, rank);
    tcp_say_farewell(peer);
    tcp_peer_end(peer, LOSS_ABRUPT, why);
    tcp_peers_report_ends(peer->link);
}

/* Packets are the fastest way over TCP. */
static bool expose(transport *base, const void *data, size_t bytes, link_ticket *ticket,
                   void **exposure) {
    (void)base, (void)data, (void)bytes, (void)ticket, (void)exposure;
    return false;
}

static link_result refuse_pull(transport *base, int rank, const link_ticket *ticket, size_t offset,
                               void *target, size_t bytes, void *token) {
    (void)ticket, (void)offset, (void)target, (void)bytes, (void)token;
    tcp_peer_end(tcp_peer_at((tcp_link *)base, rank), LOSS_ABRUPT, "has sent a malformed ticket");
    return LINK_FAILED;
}

static void destroy(transport *base) {
    tcp_link *self = (tcp_link *)base;
    /* A forked child has neither the thread nor the sockets, and shares the parent's epoll. */
    if (arena_is_inherited(self->arena)) return;
    waker_stop(&self->waker);
    tcp_listeners_close(self);
    for (int i = 0; i < self->guest_capacity; i++) tcp_close(self, &self->guests[i].caller.fd);
    LIST_EACH(node, &self->used) {
        tcp_peer *peer = LIST_OWNER(node, tcp_peer, in_used);
        tcp_say_farewell(peer);
        tcp_give_back_output(peer, false);
        tcp_peer_close(peer);
    }
    if (self->poll_fd >= 0) close(self->poll_fd);
    pool_empty(&self->pool);
    free(self->guests);
    free(self->peers);
    free(self);
}

static const link_functions functions = {.send = tcp_send,
                                         .expose = expose,
                                         .pull = refuse_pull,
                                         .progress = progress,
                                         .arm = arm,
                                         .probe = probe,
                                         .take_back = tcp_take_back,
                                         .has_all_arrived = has_all_arrived,
                                         .cut = cut,
                                         .destroy = destroy};

static ddp_status set_up(tcp_link *self, const settings *config, const network_choice *network) {
    self->poll_fd = epoll_create1(EPOLL_CLOEXEC);
    if (self->poll_fd < 0) return status_fail_errno(errno, "Cannot create the link between hosts");
    ddp_status status = tcp_card_make(network, &self->card);
    if (status == DDP_OK) status = tcp_listeners_open(self, config->ports);
    if (status != DDP_OK) return status;
    return waker_start(&self->waker, self->poll_fd, &arena_get_header(self->arena)->bell,
                       tcp_warn_of_shortage);
}

ddp_status tcp_link_create(const settings *config, const network_choice *network, arena *own,
                           transport **created) {
    tcp_link *self = calloc(1, sizeof *self);
    if (!self) return status_fail_errno(ENOMEM, "Cannot create the link between hosts");
    self->base = (transport){
        .functions = &functions, .packet_limit = TCP_PACKET_LIMIT, .pull_limit = TCP_PACKET_LIMIT};
    self->arena = own;
    self->patience = config->heartbeat;
    list *lists[] = {&self->used, &self->open, &self->writing, &self->ending};
    for (size_t i = 0; i < sizeof lists / sizeof lists[0]; i++) list_init(lists[i]);
    ddp_status status = set_up(self, config, network);
    if (status != DDP_OK) {
        destroy(&self->base);
        return status;
    }
    log_write(DDP_LOG_DEBUG, "The TCP link listens on %s, port %d.", network->interfaces,
              self->card.port);
    *created = &self->base;
    return DDP_OK;
}

const void *tcp_link_address(const transport *self, size_t *bytes) {
    const tcp_card *card = &((const tcp_link *)self)->card;
    *bytes = tcp_card_bytes(card);
    return card;
}

int tcp_link_port(const transport *self) { return ((const tcp_link *)self)->card.port; }

ddp_status tcp_link_set_job(transport *self, const job *joined) {
    tcp_link *link = (tcp_link *)self;
    ddp_status status = tcp_cards_check(joined);
    if (status != DDP_OK) return status;
    int guest_capacity = joined->size + SPARE_GUESTS;
    link->peers = calloc((size_t)joined->size, sizeof *link->peers);
    link->guests = calloc((size_t)guest_capacity, sizeof *link->guests);
    if (!link->peers || !link->guests)
        return status_fail_errno(ENOMEM, "Cannot list the ranks of other hosts");
    link->guest_capacity = guest_capacity;
    for (int i = 0; i < guest_capacity; i++) link->guests[i].caller.fd = -1;
    link->job = joined;
    return DDP_OK;
}
