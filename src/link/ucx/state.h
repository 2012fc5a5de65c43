/* The state of the link, which its files share.
 *
 * UCX's callbacks can run within any call to it, and the link's events must not. So callbacks only
 * note what happened, and progress acts on it. The exception is a packet, which UCX hands over only
 * in its own progress. */
#ifndef DDP_LINK_UCX_STATE_H
#define DDP_LINK_UCX_STATE_H

#include "link/shm/arena.h"
#include "link/ucx/address.h"
#include "link/ucx/descriptors.h"
#include "link/ucx/hail.h"
#include "link/ucx/inbox.h"
#include "link/ucx/worker.h"
#include "link/waker.h"

typedef struct ucx_link ucx_link;
typedef struct ucx_transfer ucx_transfer;
typedef struct ucx_registration ucx_registration;

enum { UCX_MESSAGE_ID = 0, UCX_CONNECTIONS = 2 };

typedef enum ucx_peer_state {
    UCX_PEER_UNUSED,
    UCX_PEER_OPENING,
    UCX_PEER_OPEN,
    UCX_PEER_FAILING, /* takes nothing new, but its last packets may be on their way */
    UCX_PEER_DRAINED, /* nothing more is delivered, but UCX may still use memory for it */
    UCX_PEER_LOST,    /* and reported */
} ucx_peer_state;

typedef struct ucx_connection {
    ucx_endpoint *endpoint; /* NULL before it opens, and after it closes */
    bool has_failed;
    bool has_heard_hail, has_heard_hello;
} ucx_connection;

typedef struct ucx_peer {
    ucx_link *link; /* NULL until first used */
    int rank;
    uint32_t token;
    ucx_peer_state state;
    ucx_connection connections[UCX_CONNECTIONS];
    ucx_connection *outgoing, *incoming;
    bool has_dialled; /* and never does so again */
    bool has_sent_hails, has_sent_hellos;

    uint32_t packets_started, packets_done;
    int sends;     /* taken, and not yet reported */
    int transfers; /* those and the pulls */
    int notices;   /* the link's own messages, and waits for a socket to open */
    ucx_transfer *waiting_pulls;
    ucx_inbox inbox;

    const char *why; /* from UCX_PEER_FAILING on */
    bool was_cut, has_sent_farewell, has_heard_farewell;
    uint32_t farewell_count; /* of packets that it has sent in all */
    uint32_t last_delivered; /* as probe saw it */
    double quiet_seconds;

    bool needs_attention;
    struct ucx_peer *next_in_need, *next_used;
} ucx_peer;

struct ucx_link {
    transport base;
    ucx_node node;
    ucx_peer *peers; /* by rank */
    ucx_peer *in_need, *used;
    ucx_transfer *finished, *last_finished, *spare, *made;
    bool is_settled; /* the last call to UCX was a progress that found nothing */
    bool is_closing;
    bool has_new_sockets;
    bool can_pull;
    int notices, closes; /* in progress, for all peers */
    double last_probe;
    unsigned shortages_seen;
    const char *shortage; /* once UCX has run out of something: why peers are lost */

    const job *job;
    arena *arena;
    ucx_registration *registrations;
    waker waker;
    ucx_sockets sockets;
    ucx_card card;
    size_t address_bytes;
    unsigned char address[NETWORK_ADDRESS_CAPACITY];
};

/* For a call outside progress that leaves it something to do: another thread may be asleep. */
static inline void ucx_link_stir(ucx_link *self) {
    self->is_settled = false;
    doorbell_ring(self->waker.bell);
}

#endif
