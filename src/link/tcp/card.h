/* What a rank publishes while it joins, and what travels on its connections. Both architectures are
 * little-endian. */
#ifndef DDP_LINK_TCP_CARD_H
#define DDP_LINK_TCP_CARD_H

#include "control/hmac.h"
#include "control/ip.h"
#include "control/join.h"

enum { TCP_FORMAT = 0x74637001, TCP_MOST_ADDRESSES = 8, TCP_REFUSAL = -1 };

typedef struct tcp_card {
    uint32_t format;
    uint16_t port, address_count;
    digest key;                               /* random, and known only within the job */
    ip_address addresses[TCP_MOST_ADDRESSES]; /* only those in use are published */
} tcp_card;

/* The first bytes in each direction. */
typedef struct tcp_greeting {
    uint32_t format;
    int32_t rank; /* the sender's, or in an answer TCP_REFUSAL */
    digest key;   /* the receiver's */
} tcp_greeting;

/* Ahead of each packet. One without a head is the sender's farewell. */
typedef struct tcp_frame {
    uint32_t head_bytes, body_bytes;
} tcp_frame;

/* With a new key and the addresses of the chosen interfaces, but no port yet. */
ddp_status tcp_card_make(const network_choice *network, tcp_card *made);

size_t tcp_card_bytes(const tcp_card *self);

/* The other members' cards are whole. */
ddp_status tcp_cards_check(const job *joined);

/* Only after the check. */
tcp_card tcp_card_of(const job_member *member);

/* Puts first the addresses that start as one of our own does: they are likely on our network. */
void tcp_card_sort(tcp_card *theirs, const tcp_card *own);

#endif
