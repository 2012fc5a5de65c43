/* A peer's states, and its end. */
#include "base/log.h"
#include "link/tcp/state.h"

tcp_peer *tcp_peer_at(tcp_link *link, int rank) {
    tcp_peer *self = &link->peers[rank];
    if (self->link) return self;
    *self = (tcp_peer){.link = link, .rank = rank, .fd = -1, .called.fd = -1, .rival_fd = -1};
    list *lists[] = {&self->in_open, &self->in_writing, &self->in_ending, &self->output.unwritten,
                     &self->output.unsent};
    for (size_t i = 0; i < sizeof lists / sizeof lists[0]; i++) list_init(lists[i]);
    list_append(&link->used, &self->in_used);
    return self;
}

static bool is_opening(tcp_peer_state state) {
    return state == TCP_PEER_CONNECTING || state == TCP_PEER_GREETED;
}

void tcp_peer_enter(tcp_peer *self, tcp_peer_state state) {
    tcp_link *link = self->link;
    link->opening_count += is_opening(state) - is_opening(self->state);
    link->open_count += (state == TCP_PEER_OPEN) - (self->state == TCP_PEER_OPEN);
    list_remove(&self->in_open);
    if (state == TCP_PEER_OPEN) list_append(&link->open, &self->in_open);
    self->state = state;
    link->has_moved = true;
}

void tcp_peer_end(tcp_peer *self, link_loss how, const char *why) {
    if (self->state >= TCP_PEER_ENDING) return;
    self->how = how;
    self->why = why;
    tcp_peer_enter(self, TCP_PEER_ENDING);
    list_append(&self->link->ending, &self->in_ending);
    doorbell_ring(self->link->waker.bell); /* the thread that reports it may be asleep */
}

void tcp_warn_of_shortage(void) {
    log_write(
        DDP_LOG_WARNING,
        "This rank has no descriptor or no memory left for a connection to another. Raise the "
        "limit on open files (ulimit -n) or on memory (ulimit -v, or the container's).");
}

/* The error may come from the other rank, which does not know the cause. */
void tcp_note_shortage(tcp_link *link) {
    if (!link->has_warned) waker_run_errand(&link->waker);
    link->has_warned = true;
}

void tcp_peer_end_for_memory(tcp_peer *self) {
    tcp_note_shortage(self->link);
    tcp_peer_end(self, LOSS_UNKNOWN, LINK_NO_MEMORY);
}

void tcp_peer_watch(tcp_peer *self, uint32_t events) {
    if (events == self->watched) return;
    int operation = !events ? EPOLL_CTL_DEL : self->watched ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
    self->watched = events;
    if (!tcp_watch(self->link, operation, self->fd, TCP_PEER, self->rank, events))
        tcp_peer_end_for_memory(self);
}

/* Closing alone would leave it in the epoll while a new child still has its copy. */
void tcp_close(const tcp_link *link, int *fd) {
    if (*fd < 0) return;
    epoll_ctl(link->poll_fd, EPOLL_CTL_DEL, *fd, NULL);
    socket_close(*fd);
    *fd = -1;
}

void tcp_peer_close(tcp_peer *self) {
    tcp_close(self->link, &self->fd);
    tcp_close(self->link, &self->called.fd);
    tcp_close(self->link, &self->rival_fd);
    pool_give(&self->link->pool, self->input.buffer);
    self->input.buffer = NULL;
}

void tcp_peers_report_ends(tcp_link *link) {
    while (!list_is_empty(&link->ending)) {
        tcp_peer *self = LIST_OWNER(link->ending.next, tcp_peer, in_ending);
        list_remove(&self->in_ending);
        tcp_give_back_output(self, true);
        tcp_peer_close(self);
        tcp_peer_enter(self, TCP_PEER_LOST);
        link->base.events->on_lost(link->base.user, self->rank, self->how, self->why);
    }
}
