/* How a packet travels as an active message, and how its order is restored: UCX promises none. */
#ifndef DDP_LINK_UCX_INBOX_H
#define DDP_LINK_UCX_INBOX_H

#include "link/link.h"

typedef enum ucx_kind { UCX_PACKET, UCX_HELLO, UCX_FAREWELL } ucx_kind;

/* Ends each message's header, after the packet's head. A packet with no body has its head as the
 * message's data instead: UCX would copy an empty message. */
typedef struct ucx_envelope {
    uint32_t number; /* of the packet, of the connection for a hello, or of all packets sent */
    uint16_t head_bytes;
    uint16_t kind;
    int32_t sender;
    uint32_t token; /* the receiver's. Last on the wire, so it also shows a message to be whole. */
} ucx_envelope;

enum { UCX_HEADER_CAPACITY = LINK_HEAD_BYTES + sizeof(ucx_envelope), UCX_MOST_EARLY = 1024 };

typedef struct ucx_message {
    const void *header;
    size_t header_bytes;
    const void *data;
    size_t data_bytes;
} ucx_message;

/* The message points into `buffer`, and at the packet's body. */
ucx_message ucx_wrap(const packet *sent, ucx_envelope envelope,
                     unsigned char buffer[UCX_HEADER_CAPACITY]);

/* False if the message is too short to have one. */
bool ucx_read_envelope(const ucx_message *message, ucx_envelope *envelope);

/* False if the lengths are impossible. */
bool ucx_unwrap(const ucx_message *message, const ucx_envelope *envelope, size_t packet_limit,
                packet *arrived);

typedef struct ucx_inbox {
    uint32_t delivered;
    struct early_packet *early; /* by number */
} ucx_inbox;

/* Gives the link's user this packet and those that waited for it, or keeps a copy. False for a
 * number that repeats or is too far ahead, and without memory. */
bool ucx_inbox_accept(ucx_inbox *self, const transport *link, int peer, uint32_t number,
                      const packet *arrived);
void ucx_inbox_clear(ucx_inbox *self);

#endif
