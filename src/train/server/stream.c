#include "train/server/stream.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/uio.h>

/* From one stream, so that the others get their turn. */
#define BYTES_PER_TURN (512 * KIB)

enum { FRAMES_PER_WRITE = 32, PROBES_PER_HEARTBEAT = 8, LONGEST_PROBE_INTERVAL = 3600 };

parcel *parcel_create(pool *home, size_t bytes) {
    parcel *made = pool_take(home, sizeof *made + bytes);
    if (made) *made = (parcel){.home = home, .references = 1};
    return made;
}

void parcel_release(parcel **held) {
    if (*held && --(*held)->references == 0) pool_give((*held)->home, *held);
    *held = NULL;
}

static void set_option(int fd, int level, int name, int value) {
    setsockopt(fd, level, name, &value, sizeof value);
}

void stream_open(stream *self, int fd, double heartbeat) {
    *self = (stream){.fd = fd, .is_tcp = socket_own_end(fd).address.ss_family != AF_UNIX};
    if (!self->is_tcp) {
        set_option(fd, SOL_SOCKET, SO_SNDBUF, BYTES_PER_TURN);
        return;
    }
    double seconds = heartbeat / PROBES_PER_HEARTBEAT;
    int interval = seconds < LONGEST_PROBE_INTERVAL ? (int)seconds + 1 : LONGEST_PROBE_INTERVAL;
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, interval);
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, interval);
    set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, 2 * PROBES_PER_HEARTBEAT);
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
}

static outgoing *queued(const stream *self, size_t place) {
    return &self->queue[(self->first + place) % self->capacity];
}

static void drop_first(stream *self) {
    parcel_release(&queued(self, 0)->owner);
    self->first = (self->first + 1) % self->capacity;
    self->count--;
}

void stream_close(stream *self) {
    if (self->fd < 0) return;
    stream_flush(self);
    while (self->count > 0) drop_first(self);
    free(self->queue);
    socket_close(self->fd);
    self->queue = NULL;
    self->fd = -1;
    if (!self->error) self->error = -EPIPE;
}

static bool grow(stream *self) {
    size_t capacity = size_max(16, 2 * self->capacity);
    outgoing *grown = malloc(capacity * sizeof *grown);
    if (!grown) return false;
    for (size_t i = 0; i < self->count; i++) grown[i] = *queued(self, i);
    free(self->queue);
    self->queue = grown;
    self->capacity = capacity;
    self->first = 0;
    return true;
}

static void enqueue(stream *self, outgoing next) {
    if (self->fd < 0 || self->error || self->is_mute) return;
    if (self->count == self->capacity && !grow(self)) {
        self->error = -ENOMEM;
        return;
    }
    if (next.owner) next.owner->references++;
    *queued(self, self->count++) = next;
}

void stream_send(stream *self, frame head, const void *body) {
    enqueue(self, (outgoing){head, body, NULL});
}

void stream_send_parcel(stream *self, frame head, parcel *body) {
    enqueue(self, (outgoing){head, body ? body->data : NULL, body});
}

/* Lists what is not written yet of the first few frames, and returns its size. */
static size_t list_output(const stream *self, struct msghdr *message) {
    size_t skipped = self->written;
    size_t total = 0;
    for (size_t i = 0; i < size_min(self->count, FRAMES_PER_WRITE); i++) {
        const outgoing *next = queued(self, i);
        const struct iovec parts[] = {{(void *)&next->head, sizeof next->head},
                                      {(void *)next->body, next->head.bytes}};
        for (const struct iovec *part = parts; part < parts + 2; part++) {
            size_t done = size_min(skipped, part->iov_len);
            skipped -= done;
            if (done == part->iov_len) continue;
            message->msg_iov[message->msg_iovlen++] =
                (struct iovec){(char *)part->iov_base + done, part->iov_len - done};
            total += part->iov_len - done;
        }
    }
    return total;
}

void stream_flush(stream *self) {
    while (stream_has_output(self)) {
        struct iovec parts[2 * FRAMES_PER_WRITE];
        struct msghdr message = {.msg_iov = parts};
        size_t offered = list_output(self, &message);
        ssize_t taken = sendmsg(self->fd, &message, MSG_NOSIGNAL);
        if (taken < 0) {
            self->is_mute = errno != EAGAIN && errno != EINTR;
            if (self->is_mute) shutdown(self->fd, SHUT_RDWR); /* so that reading finds an end */
            return;
        }
        self->sent += (size_t)taken;
        self->written += (size_t)taken;
        while (self->count > 0 && self->written >= sizeof(frame) + queued(self, 0)->head.bytes) {
            self->written -= sizeof(frame) + queued(self, 0)->head.bytes;
            drop_first(self);
        }
        if ((size_t)taken < offered) return;
    }
}

/* Reads the rest of the body, and with it the next head. False if there is no more for now. */
static bool read_on(stream *self) {
    size_t of_body = self->is_in_body ? self->head.bytes - self->body_read : 0;
    size_t of_head = sizeof(frame) - self->next_head_read;
    const struct iovec parts[] = {{of_body ? self->body + self->body_read : NULL, of_body},
                                  {(char *)&self->next_head + self->next_head_read, of_head}};
    ssize_t got = readv(self->fd, parts, 2);
    if (got == 0) self->error = -EPIPE;
    if (got < 0 && errno != EAGAIN && errno != EINTR) self->error = -errno;
    if (got <= 0) return false;
    self->received += (size_t)got;
    self->body_read += size_min((size_t)got, of_body);
    self->next_head_read += (size_t)got - size_min((size_t)got, of_body);
    return (size_t)got == of_body + of_head;
}

static int begin_body(stream *self, const stream_reader *reader, void *user) {
    self->head = self->next_head;
    self->next_head_read = self->body_read = 0;
    self->is_in_body = true;
    if (self->head.bytes > LONGEST_BODY) return -EPROTO;
    void *body = NULL;
    int error = self->head.bytes ? reader->place(user, &self->head, &body) : 0;
    self->body = body;
    return error;
}

void stream_receive(stream *self, const stream_reader *reader, void *user) {
    uint64_t enough = self->received + BYTES_PER_TURN;
    for (bool has_more = true; !self->error;) {
        int error = 0;
        if (self->is_in_body && self->body_read == self->head.bytes) {
            self->is_in_body = false;
            error = reader->take(user, &self->head);
        } else if (!self->is_in_body && self->next_head_read == sizeof(frame)) {
            error = begin_body(self, reader, user);
        } else if (has_more && self->received < enough) {
            has_more = read_on(self);
        } else {
            return;
        }
        if (error) self->error = error;
    }
}

static bool read_tcp_state(const stream *self, struct tcp_info *state) {
    socklen_t length = sizeof *state;
    return self->is_tcp && !self->error &&
           getsockopt(self->fd, IPPROTO_TCP, TCP_INFO, state, &length) == 0;
}

double stream_round_trip(const stream *self) {
    struct tcp_info state;
    return read_tcp_state(self, &state) ? state.tcpi_rtt * 1e-6 : 0;
}

/* TCP_USER_TIMEOUT would also give up on a stopped process, whose window stays closed. */
void stream_check_host(stream *self, double heartbeat) {
    struct tcp_info state;
    if (!read_tcp_state(self, &state)) return;
    bool is_unanswered = state.tcpi_retransmits > 1 || state.tcpi_probes > 1;
    if (is_unanswered && state.tcpi_last_ack_recv >= heartbeat * 1e3) self->error = -ETIMEDOUT;
}
