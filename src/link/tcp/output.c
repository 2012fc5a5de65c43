/* Handing packets to the kernel, and following them until they have left it. */
#include <errno.h>
#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/uio.h>

#include "link/tcp/state.h"

/* What a peer may have waiting. More would only leave the cache before it is sent. */
#define MOST_WAITING_BYTES (2 * TCP_PACKET_LIMIT)
enum { MOST_WAITING_PACKETS = 64 };

/* A body up to this is copied behind its head, since one part is sent faster than two. */
enum { JOINED_BODY_BYTES = 1024 };

typedef struct pieces {
    const char *front, *body;
    size_t front_bytes, body_bytes;
    size_t written;
} pieces;

typedef struct waiting_packet {
    list node;
    void *token;
    bool is_taken_back;
    char *copy; /* of the body, then */
    pieces parts;
    uint64_t end; /* among all the bytes written, once it is */
    char front[];
} waiting_packet;

static size_t length_of(const pieces *parts) { return parts->front_bytes + parts->body_bytes; }

static ssize_t send_rest(int fd, const pieces *parts) {
    size_t done = parts->written;
    if (done >= parts->front_bytes) {
        return send(fd, parts->body + (done - parts->front_bytes), length_of(parts) - done,
                    MSG_NOSIGNAL);
    }
    if (parts->body_bytes == 0)
        return send(fd, parts->front + done, parts->front_bytes - done, MSG_NOSIGNAL);
    struct iovec both[] = {{(char *)parts->front + done, parts->front_bytes - done},
                           {(char *)parts->body, parts->body_bytes}};
    return sendmsg(fd, &(struct msghdr){.msg_iov = both, .msg_iovlen = 2}, MSG_NOSIGNAL);
}

/* The socket counts as writable only with fewer unsent bytes than this, or than half of it. 0 lifts
 * that. */
static void set_low_mark(tcp_peer *peer, int bytes) {
    setsockopt(peer->fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &bytes, sizeof bytes);
    peer->output.has_low_mark = bytes != 0;
}

/* True if the kernel has all of it. After a failure, reading finds what came before, and the end.
 */
static bool write_packet(tcp_peer *peer, pieces *parts) {
    if (peer->output.has_low_mark) set_low_mark(peer, 0);
    ssize_t sent = send_rest(peer->fd, parts);
    if (sent > 0) {
        parts->written += (size_t)sent;
        peer->output.written += (size_t)sent;
        peer->link->has_moved = true;
    } else if (sent < 0 && errno != EAGAIN && errno != EINTR) {
        peer->output.is_broken = true;
        shutdown(peer->fd, SHUT_RDWR);
    }
    return parts->written == length_of(parts);
}

/* A kernel that cannot tell is taken to hold none. */
static size_t queued_bytes(const tcp_peer *peer, unsigned long kind) {
    int bytes = 0;
    return ioctl(peer->fd, kind, &bytes) == 0 && bytes > 0 ? (size_t)bytes : 0;
}

static waiting_packet *first_of(const list *queue) {
    return list_is_empty(queue) ? NULL : LIST_OWNER(queue->next, waiting_packet, node);
}

static link_result keep(tcp_peer *peer, const pieces *parts, void *token) {
    tcp_output *self = &peer->output;
    waiting_packet *kept = pool_take(&peer->link->pool, sizeof *kept + parts->front_bytes);
    if (!kept) {
        tcp_peer_end_for_memory(peer);
        return LINK_FAILED;
    }
    *kept = (waiting_packet){.token = token, .parts = *parts, .end = self->written};
    kept->parts.front = memcpy(kept->front, parts->front, parts->front_bytes);
    list_append(parts->written == length_of(parts) ? &self->unsent : &self->unwritten, &kept->node);
    self->bytes += length_of(parts);
    if (self->count++ == 0) list_append(&peer->link->writing, &peer->in_writing);
    return LINK_TAKEN;
}

link_result tcp_send(transport *base, int rank, const packet *sent, void *token) {
    tcp_peer *peer = tcp_call((tcp_link *)base, rank);
    const tcp_output *self = &peer->output;
    if (peer->state > TCP_PEER_OPEN || self->is_broken) return LINK_FAILED;
    if (self->count == MOST_WAITING_PACKETS || self->bytes >= MOST_WAITING_BYTES) return LINK_BUSY;

    char front[sizeof(tcp_frame) + LINK_HEAD_BYTES + JOINED_BODY_BYTES];
    const tcp_frame frame = {(uint32_t)sent->head_bytes, (uint32_t)sent->body_bytes};
    memcpy(front, &frame, sizeof frame);
    memcpy(front + sizeof frame, sent->head, sent->head_bytes);
    pieces parts = {front, sent->body, sizeof frame + sent->head_bytes, sent->body_bytes, 0};
    if (parts.body_bytes > 0 && parts.body_bytes <= JOINED_BODY_BYTES) {
        memcpy(front + parts.front_bytes, parts.body, parts.body_bytes);
        parts = (pieces){.front = front, .front_bytes = length_of(&parts)};
    }
    bool is_written = peer->state == TCP_PEER_OPEN && list_is_empty(&self->unwritten) &&
                      write_packet(peer, &parts);
    if (is_written && self->count == 0 && queued_bytes(peer, SIOCOUTQNSD) == 0) return LINK_DONE;
    return keep(peer, &parts, token);
}

static void release(tcp_peer *peer, waiting_packet *over) {
    tcp_output *self = &peer->output;
    self->bytes -= length_of(&over->parts);
    list_remove(&over->node);
    pool_give(&peer->link->pool, over->copy);
    pool_give(&peer->link->pool, over);
    if (--self->count == 0) list_remove(&peer->in_writing);
}

static void report(tcp_peer *peer, waiting_packet *over, bool has_succeeded) {
    const transport *base = &peer->link->base;
    void *token = over->token;
    bool is_awaited = !over->is_taken_back;
    release(peer, over);
    peer->link->has_moved = true;
    if (is_awaited) base->events->on_done(base->user, token, has_succeeded);
}

static void report_sent(tcp_peer *peer) {
    const tcp_output *self = &peer->output;
    if (list_is_empty(&self->unsent)) return;
    size_t unsent = queued_bytes(peer, SIOCOUTQNSD);
    for (waiting_packet *next; (next = first_of(&self->unsent));) {
        if (self->written - next->end < unsent) return;
        report(peer, next, true);
    }
}

void tcp_write(tcp_peer *peer) {
    tcp_output *self = &peer->output;
    if (peer->state != TCP_PEER_OPEN || self->is_broken) return;
    for (waiting_packet *next; (next = first_of(&self->unwritten));) {
        if (!write_packet(peer, &next->parts)) break;
        next->end = self->written;
        list_move(&self->unsent, &next->node);
    }
    report_sent(peer);
    if (self->count == 0 && peer->watched) tcp_peer_watch(peer, EPOLLIN);
}

void tcp_watch_output(tcp_peer *peer) {
    const tcp_output *self = &peer->output;
    if (peer->state != TCP_PEER_OPEN) return;
    if (list_is_empty(&self->unwritten))
        set_low_mark(peer, (int)(self->written - first_of(&self->unsent)->end) + 1);
    tcp_peer_watch(peer, EPOLLIN | EPOLLOUT);
}

static void take_back_from(tcp_peer *peer, list *queue, void *token) {
    const transport *base = &peer->link->base;
    LIST_EACH(node, queue) {
        waiting_packet *each = LIST_OWNER(node, waiting_packet, node);
        pieces *parts = &each->parts;
        if (each->token != token || each->is_taken_back) continue;
        if (parts->body_bytes > 0 && parts->written < length_of(parts)) {
            each->copy = pool_take(&peer->link->pool, parts->body_bytes);
            if (!each->copy) continue;
            parts->body = memcpy(each->copy, parts->body, parts->body_bytes);
        }
        each->is_taken_back = true;
        base->events->on_done(base->user, token, false);
    }
}

void tcp_take_back(transport *base, int rank, void *token) {
    tcp_peer *peer = tcp_peer_at((tcp_link *)base, rank);
    take_back_from(peer, &peer->output.unsent, token);
    take_back_from(peer, &peer->output.unwritten, token);
}

void tcp_give_back_output(tcp_peer *peer, bool has_events) {
    if (has_events) report_sent(peer);
    const list *queues[] = {&peer->output.unsent, &peer->output.unwritten};
    for (size_t i = 0; i < sizeof queues / sizeof queues[0]; i++) {
        for (waiting_packet *next; (next = first_of(queues[i]));) {
            has_events ? report(peer, next, false) : release(peer, next);
        }
    }
}

/* Behind unsent bytes it might be lost, or taken for a part of them. */
void tcp_say_farewell(const tcp_peer *peer) {
    const tcp_frame farewell = {0};
    if (peer->state == TCP_PEER_OPEN && list_is_empty(&peer->output.unwritten))
        send(peer->fd, &farewell, sizeof farewell, MSG_NOSIGNAL);
}

/* It may be waiting for ours likewise, which the kernel would hold back for 40 ms. */
bool tcp_awaits_acknowledgement(const tcp_peer *peer) {
    const int at_once = 1;
    setsockopt(peer->fd, IPPROTO_TCP, TCP_QUICKACK, &at_once, sizeof at_once);
    return !peer->output.is_broken && queued_bytes(peer, SIOCOUTQ) > 0;
}
