/* A link moves packets between this rank and others, which it names by their rank in the job.
 *
 * Packets to one peer arrive whole, once, and in the order of sending. A connection opens when it
 * is first needed. No function waits for a peer, and one thread at a time calls them. */
#ifndef DDP_LINK_LINK_H
#define DDP_LINK_LINK_H

#include <stdbool.h>

#include "ddp_abi.h"

enum { LINK_HEAD_BYTES = 768, LINK_TICKET_BYTES = 496 };

/* Reasons for a loss, as on_lost gives them. */
#define LINK_MALFORMED "has sent a malformed packet"
#define LINK_HAS_LEFT "has left the job, or has given this rank up"
#define LINK_BROKEN "has exited or was killed, or the network to it has failed"
#define LINK_UNREACHABLE                                                                           \
    "cannot be reached: it has exited or was killed, or the network blocks it (see "               \
    "LIBDDP_INTERFACE and LIBDDP_PORTS)"
#define LINK_NO_MEMORY                                                                             \
    "cannot be reached, as this rank has no memory left. Free some, or raise the limit "           \
    "(ulimit -v, or the container's)."

typedef struct transport transport;

/* Two parts, so that neither end has to copy them together. Either may have any alignment. */
typedef struct packet {
    const void *head;
    size_t head_bytes; /* from 1 to LINK_HEAD_BYTES */
    const void *body;
    size_t body_bytes; /* from 0 to the link's packet_limit */
} packet;

/* Tells a peer where exposed memory lies. Only its first `length` bytes travel. */
typedef struct link_ticket {
    size_t length;
    unsigned char bytes[LINK_TICKET_BYTES];
} link_ticket;

typedef enum link_result {
    LINK_DONE,   /* the memory is free again, and a packet would outlive this process's exit */
    LINK_TAKEN,  /* the link uses the memory until on_done */
    LINK_BUSY,   /* nothing happened: try again after progress */
    LINK_FAILED, /* nothing happened, and on_lost has come or will come */
} link_result;

typedef enum link_loss {
    LOSS_ORDERLY, /* it destroyed its link */
    LOSS_ABRUPT,
    LOSS_UNKNOWN /* it was gone before the first contact */
} link_loss;

/* They run only within progress, probe, take_back and cut, and do not call the link. */
typedef struct link_events {
    void (*on_packet)(void *user, int peer, const packet *arrived); /* valid during the call */
    /* A link may ask where the body of a packet should go, before it has all of it. It asks again
     * before each write. With NULL it keeps the body itself; after an earlier place, NULL means
     * that the body is no longer wanted. on_packet follows in any case. */
    void *(*find_place)(void *user, int peer, const packet *coming);
    void (*on_done)(void *user, void *token, bool has_succeeded);
    /* Once for a peer, after its last packet and after on_done for all that was taken for it.
     * `why` completes a sentence that starts with the rank, such as "has exited or was killed". */
    void (*on_lost)(void *user, int peer, link_loss how, const char *why);
} link_events;

typedef struct link_functions {
    /* The head is free on return. A link takes only a few packets for a peer before it is busy,
     * since what it has taken cannot be called back. */
    link_result (*send)(transport *self, int peer, const packet *sent, void *token);

    /* Lets peers read the memory directly until conceal, if the link can do that faster than it
     * sends packets. */
    bool (*expose)(transport *self, const void *data, size_t bytes, link_ticket *ticket,
                   void **exposure);
    void (*conceal)(transport *self, void *exposure);
    /* Reads at most pull_limit bytes, from `offset` into what the peer exposed. Never busy. */
    link_result (*pull)(transport *self, int peer, const link_ticket *ticket, size_t offset,
                        void *target, size_t bytes, void *token);

    /* Does a bounded amount of work. True if anything happened. */
    bool (*progress)(transport *self);
    /* Before a sleep: false if progress has more to do. Otherwise the rank's doorbell rings once it
     * has. */
    bool (*arm)(transport *self);
    /* The checks that are too slow for progress, for a peer that is awaited, or -1 for none. Runs
     * a few times a second. */
    void (*probe)(transport *self, int peer);
    /* Optional. Runs on_done, as a failure, for the packets that were taken with this token. They
     * are still sent, from a copy. Short of memory, it leaves them as they are. */
    void (*take_back)(transport *self, int peer, void *token);
    /* Optional. For a rank that is about to end: false while the network could still lose a packet
     * that is done. */
    bool (*has_all_arrived)(transport *self);
    /* Gives the peer up for good. Its on_done and on_lost have run when this returns. */
    void (*cut)(transport *self, int peer, const char *why);

    /* Nothing is exposed any more. What is still taken is dropped, without events. */
    void (*destroy)(transport *self);
} link_functions;

/* The first member of each link's own struct. */
struct transport {
    const link_functions *functions;
    size_t packet_limit; /* at least 4 KiB, and equal on all ranks */
    size_t pull_limit;
    /* Set by the link's user before any of its functions is called: */
    const link_events *events;
    void *user;
};

#endif
