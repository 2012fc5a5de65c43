/* Frames over a socket, in both directions and without ever waiting. Not thread-safe. */
#ifndef DDP_TRAIN_SERVER_STREAM_H
#define DDP_TRAIN_SERVER_STREAM_H

#include <stdalign.h>
#include <string.h>

#include "base/pool.h"
#include "train/server/protocol.h"

/* A body that may be on its way to several receivers. */
typedef struct parcel {
    pool *home;
    int references;
    alignas(max_align_t) char data[];
} parcel;

/* With one reference; NULL if memory has run out. */
parcel *parcel_create(pool *home, size_t bytes);

/* Drops the reference, if there is one, and clears the pointer. */
void parcel_release(parcel **held);

typedef struct outgoing {
    frame head;
    const void *body;
    parcel *owner; /* or NULL */
} outgoing;

typedef struct stream {
    int fd;
    int error; /* why it has ended: a negated errno, with -EPIPE for a close; else 0 */
    bool is_tcp;
    bool is_mute; /* writing has failed, but what the other end has sent is still to be read */
    uint64_t sent, received;

    outgoing *queue; /* a ring */
    size_t first, count, capacity;
    size_t written; /* of the first */

    frame head, next_head;
    size_t next_head_read, body_read;
    char *body;
    bool is_in_body;
} stream;

typedef struct stream_reader {
    /* Finds room for a body that is not empty. Returns 0, or the error that ends the stream. */
    int (*place)(void *user, const frame *head, void **body);
    /* For a whole frame. Returns likewise. */
    int (*take)(void *user, const frame *head);
} stream_reader;

/* Takes over the socket. Its kernel asks an idle peer's several times in a heartbeat. */
void stream_open(stream *self, int fd, double heartbeat);

/* Sends what can go at once, and drops the rest. Does nothing the second time. */
void stream_close(stream *self);

/* Both queue a frame. A body stays in use until it is written. A parcel may be NULL. */
void stream_send(stream *self, frame head, const void *body);
void stream_send_parcel(stream *self, frame head, parcel *body);

void stream_flush(stream *self);

/* Reads a bounded amount. */
void stream_receive(stream *self, const stream_reader *reader, void *user);

/* Ends the stream with -ETIMEDOUT if the other host has not answered its kernel for that long. A
 * process that is merely stopped does not count. */
void stream_check_host(stream *self, double heartbeat);

/* In seconds, as the kernel has measured it; 0 on one host. */
double stream_round_trip(const stream *self);

static inline bool stream_has_output(const stream *self) {
    return self->count > 0 && !self->is_mute && !self->error;
}

#endif
