/* Opening a connection. The caller greets, the other rank answers, and then packets may flow. Each
 * shows the other's key, which a stranger and a later owner of the port lack.
 *
 * If both have greeted, the lower rank's call counts. It leaves the other unanswered, so that the
 * higher rank would still notice its death, and falls back on it if its own call fails. */
#include <errno.h>
#include <poll.h>

#include "base/clock.h"
#include "link/tcp/state.h"

/* After which a rank's next address is tried, if it has one. */
#define SECONDS_TO_CONNECT 4.0
#define SECONDS_BETWEEN_ROUNDS 0.2

/* A call of ours may be unanswered because that rank's own is the one that we cannot take. */
#define SECONDS_OF_DEAFNESS 1.0

/* A rank hangs up on its oldest silent caller when it has no room for more. */
enum { MOST_HANG_UPS = 8 };

static const char no_descriptors[] = "cannot be reached, as this rank has no descriptor left. "
                                     "Raise the limit on open files (ulimit -n).";

static tcp_card card_of(const tcp_peer *self) {
    return tcp_card_of(&self->link->job->members[self->rank]);
}

static bool greet(const tcp_peer *self, int fd, int32_t rank) {
    const tcp_greeting greeting = {TCP_FORMAT, rank, card_of(self).key};
    return socket_send(fd, &greeting, sizeof greeting, NULL) == 0;
}

typedef enum { HEARD_PART, HEARD_RANK, HEARD_END, HEARD_NONSENSE } hearing;

/* Reads no byte beyond the greeting. */
static hearing hear(const tcp_link *link, tcp_stranger *other) {
    char *rest = (char *)&other->heard + other->heard_bytes;
    ssize_t got = recv(other->fd, rest, sizeof other->heard - other->heard_bytes, 0);
    if (got < 0 && (errno == EAGAIN || errno == EINTR)) return HEARD_PART;
    if (got <= 0) return HEARD_END;
    other->heard_bytes += (size_t)got;
    if (other->heard_bytes < sizeof other->heard) return HEARD_PART;
    bool has_key = digest_equal(&other->heard.key, &link->card.key);
    return has_key && other->heard.format == TCP_FORMAT ? HEARD_RANK : HEARD_NONSENSE;
}

static void adopt(tcp_peer *self, int *proven) {
    self->fd = *proven;
    *proven = -1;
    tcp_close(self->link, &self->called.fd);
    tcp_close(self->link, &self->rival_fd);
    tcp_peer_enter(self, TCP_PEER_OPEN);
    epoll_ctl(self->link->poll_fd, EPOLL_CTL_DEL, self->fd, NULL); /* as what it was before */
    tcp_peer_watch(self, EPOLLIN);
}

/* ---- Calling ---- */

/* A network may be back in a moment, but a rank that refuses is gone. */
static void end_round(tcp_peer *self) {
    self->address_index = 0;
    self->called_at = clock_now();
    tcp_peer_enter(self, TCP_PEER_CONNECTING);
    if (self->was_refused || self->called_at - self->first_called_at >= self->link->patience)
        tcp_peer_end(self, LOSS_UNKNOWN, LINK_UNREACHABLE);
}

/* At the first address from address_index on that does not fail at once. */
static void dial(tcp_peer *self) {
    tcp_link *link = self->link;
    tcp_close(link, &self->called.fd);
    if (self->rival_fd >= 0 && greet(self, self->rival_fd, link->job->rank)) {
        adopt(self, &self->rival_fd);
        return;
    }
    tcp_card card = card_of(self);
    tcp_card_sort(&card, &link->card);
    for (; self->address_index < card.address_count; self->address_index++) {
        const endpoint at = endpoint_make(card.addresses[self->address_index], card.port);
        int fd = socket_connect(&at);
        if (fd == -EMFILE || fd == -ENFILE) {
            tcp_note_shortage(link);
            tcp_peer_end(self, LOSS_UNKNOWN, no_descriptors);
        }
        if (fd == -ENOMEM || fd == -ENOBUFS) tcp_peer_end_for_memory(self);
        if (self->state == TCP_PEER_ENDING) return;
        self->was_refused |= fd == -ECONNREFUSED;
        if (fd < 0) continue;
        self->called = (tcp_stranger){.fd = fd};
        self->called_at = clock_now();
        tcp_peer_enter(self, TCP_PEER_CONNECTING);
        if (!tcp_watch(link, EPOLL_CTL_ADD, fd, TCP_PEER, self->rank, EPOLLOUT))
            tcp_peer_end_for_memory(self);
        return;
    }
    end_round(self);
}

static void dial_next_address(tcp_peer *self, bool was_refused) {
    self->was_refused |= was_refused;
    self->address_index++;
    self->hang_ups = 0;
    dial(self);
}

static void dial_again(tcp_peer *self) {
    if (++self->hang_ups > MOST_HANG_UPS) {
        dial_next_address(self, true);
    } else {
        dial(self);
    }
}

tcp_peer *tcp_call(tcp_link *link, int rank) {
    tcp_peer *self = tcp_peer_at(link, rank);
    if (self->state != TCP_PEER_UNUSED) return self;
    self->first_called_at = clock_now();
    dial(self);
    return self;
}

static void finish_connecting(tcp_peer *self) {
    int fd = self->called.fd;
    if (poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, 0) <= 0) return;
    int error = socket_error(fd);
    if (error && error != -ECONNRESET && error != -EPIPE) {
        dial_next_address(self, error == -ECONNREFUSED);
    } else if (!error && greet(self, fd, self->link->job->rank) &&
               tcp_watch(self->link, EPOLL_CTL_MOD, fd, TCP_PEER, self->rank, EPOLLIN)) {
        tcp_peer_enter(self, TCP_PEER_GREETED);
    } else {
        dial_again(self);
    }
}

static void hear_answer(tcp_peer *self) {
    hearing heard = hear(self->link, &self->called);
    if (heard == HEARD_PART) return;
    if (heard == HEARD_END) {
        dial_again(self);
    } else if (heard == HEARD_RANK && self->called.heard.rank == self->rank) {
        adopt(self, &self->called.fd);
    } else if (heard == HEARD_RANK && self->called.heard.rank == TCP_REFUSAL) {
        tcp_peer_end(self, LOSS_ORDERLY, LINK_HAS_LEFT);
    } else {
        dial_next_address(self, true);
    }
}

void tcp_continue_call(tcp_peer *self) {
    (self->state == TCP_PEER_CONNECTING ? finish_connecting : hear_answer)(self);
}

void tcp_check_call(tcp_peer *self, double now) {
    double deaf_since = self->link->deaf_since;
    if (self->state == TCP_PEER_GREETED && deaf_since != 0 &&
        now - deaf_since > SECONDS_OF_DEAFNESS)
        tcp_peer_end(self, LOSS_UNKNOWN, no_descriptors);
    if (self->state != TCP_PEER_CONNECTING) return;
    double seconds = now - self->called_at;
    if (self->called.fd < 0) {
        if (seconds > SECONDS_BETWEEN_ROUNDS) dial(self);
    } else if (seconds > SECONDS_TO_CONNECT && card_of(self).address_count > 1) {
        dial_next_address(self, false);
    }
}

/* ---- Being called ---- */

static void answer(tcp_peer *self, tcp_stranger *caller) {
    tcp_link *link = self->link;
    if (self->state >= TCP_PEER_OPEN) {
        if (self->state > TCP_PEER_OPEN) greet(self, caller->fd, TCP_REFUSAL);
    } else if (self->state == TCP_PEER_GREETED && link->job->rank < self->rank) {
        tcp_close(link, &self->rival_fd);
        epoll_ctl(link->poll_fd, EPOLL_CTL_DEL, caller->fd, NULL);
        self->rival_fd = caller->fd;
        caller->fd = -1;
    } else if (greet(self, caller->fd, link->job->rank)) {
        adopt(self, &caller->fd);
    }
}

void tcp_hear_guest(tcp_link *link, tcp_stranger *guest) {
    hearing heard = guest->fd < 0 ? HEARD_PART : hear(link, guest);
    if (heard == HEARD_PART) return;
    int32_t rank = guest->heard.rank;
    if (heard == HEARD_RANK && rank >= 0 && rank < link->job->size && rank != link->job->rank)
        answer(tcp_peer_at(link, rank), guest);
    tcp_close(link, &guest->fd);
}
