/* Cutting what arrives into packets. A large body is read straight to where the user wants it. */
#include <errno.h>
#include <string.h>
#include <sys/uio.h>

#include "link/tcp/state.h"

/* Its frame has been read. */
static bool awaits_body(const tcp_input *self) {
    return self->front_bytes > sizeof(tcp_frame) &&
           self->front_bytes == sizeof(tcp_frame) + self->front.frame.head_bytes;
}

static packet packet_with(const tcp_input *self, const void *body) {
    const tcp_frame *frame = &self->front.frame;
    return (packet){self->front.head, frame->head_bytes, body, frame->body_bytes};
}

/* Where the body starts. NULL if the peer had to be given up. */
static char *find_body(tcp_peer *peer) {
    tcp_input *self = &peer->input;
    const transport *base = &peer->link->base;
    const packet coming = packet_with(self, NULL);
    char *place = base->events->find_place(base->user, peer->rank, &coming);
    if (place) {
        if (!self->has_had_place && self->body_bytes) memcpy(place, self->buffer, self->body_bytes);
        self->has_had_place = true;
        return place;
    }
    if (!self->buffer) self->buffer = pool_take(&peer->link->pool, coming.body_bytes);
    if (!self->buffer) tcp_peer_end_for_memory(peer);
    return self->buffer;
}

static void deliver(tcp_peer *peer, const char *body) {
    tcp_input *self = &peer->input;
    const transport *base = &peer->link->base;
    const packet whole = packet_with(self, body);
    base->events->on_packet(base->user, peer->rank, &whole);
    pool_give(&peer->link->pool, self->buffer);
    self->buffer = NULL;
    self->front_bytes = self->body_bytes = 0;
    self->has_had_place = false;
    self->is_streaming = whole.body_bytes >= TCP_STREAM_PACKET_BYTES;
}

static void check_frame(tcp_peer *peer) {
    const tcp_frame *frame = &peer->input.front.frame;
    if (frame->head_bytes == 0 && frame->body_bytes == 0) {
        tcp_peer_end(peer, LOSS_ORDERLY, LINK_HAS_LEFT);
    } else if (frame->head_bytes == 0 || frame->head_bytes > LINK_HEAD_BYTES ||
               frame->body_bytes > TCP_PACKET_LIMIT) {
        tcp_peer_end(peer, LOSS_ABRUPT, LINK_MALFORMED);
    }
}

/* Returns how many of the bytes belong to the frame, or else to the head. */
static size_t take_front(tcp_peer *peer, const char *data, size_t bytes) {
    tcp_input *self = &peer->input;
    size_t wanted = sizeof(tcp_frame);
    if (self->front_bytes >= sizeof(tcp_frame)) wanted += self->front.frame.head_bytes;
    size_t taken = size_min(bytes, wanted - self->front_bytes);
    memcpy((char *)&self->front + self->front_bytes, data, taken);
    self->front_bytes += taken;
    if (self->front_bytes == sizeof(tcp_frame)) check_frame(peer);
    return taken;
}

/* What follows the end of a body, up to the end of the inbox. */
static void parse(tcp_peer *peer, const char *data, const char *end) {
    tcp_input *self = &peer->input;
    while (data < end && peer->state == TCP_PEER_OPEN) {
        data += take_front(peer, data, (size_t)(end - data));
        if (!awaits_body(self)) continue;
        size_t rest = (size_t)(end - data);
        if (rest >= self->front.frame.body_bytes) {
            const char *body = data;
            data += self->front.frame.body_bytes;
            deliver(peer, body);
            continue;
        }
        char *body = rest ? find_body(peer) : NULL;
        if (body) memcpy(body, data, rest);
        self->body_bytes = rest;
        return;
    }
}

/* False if nothing has come. */
static bool has_read(tcp_peer *peer, ssize_t result) {
    if (result > 0) return peer->link->has_moved = true;
    if (result == 0 || (errno != EAGAIN && errno != EINTR))
        tcp_peer_end(peer, LOSS_ABRUPT, LINK_BROKEN);
    return false;
}

/* With the next packet's front, which saves a system call. */
static void read_body(tcp_peer *peer) {
    tcp_input *self = &peer->input;
    char *inbox = peer->link->inbox;
    char *body = find_body(peer);
    if (!body) return;
    size_t missing = self->front.frame.body_bytes - self->body_bytes;
    struct iovec parts[] = {{body + self->body_bytes, missing}, {inbox, sizeof self->front}};
    ssize_t got = recvmsg(peer->fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, 0);
    if (!has_read(peer, got)) return;
    self->body_bytes += size_min((size_t)got, missing);
    if ((size_t)got < missing) return;
    deliver(peer, body);
    parse(peer, inbox, inbox + ((size_t)got - missing));
}

/* One read a turn: the user may have a place for the next packet once it has seen this one. */
void tcp_read(tcp_peer *self) {
    if (awaits_body(&self->input)) {
        read_body(self);
        return;
    }
    char *inbox = self->link->inbox;
    size_t most = self->input.is_streaming ? TCP_INBOX_BYTES : TCP_FIRST_READ_BYTES;
    ssize_t got = recv(self->fd, inbox, most, 0);
    if (has_read(self, got)) parse(self, inbox, inbox + got);
}
