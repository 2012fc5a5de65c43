/* What a rank publishes: this card, followed by the address of its UCX worker. */
#ifndef DDP_LINK_UCX_ADDRESS_H
#define DDP_LINK_UCX_ADDRESS_H

#include "control/join.h"

enum { UCX_CARD_FORMAT = 0x75637802 };

typedef struct ucx_card {
    uint32_t format;
    uint32_t token; /* random: tells this rank from an earlier owner of its port */
    uint64_t segment_bytes;
    uint8_t is_rdma;
    uint8_t has_one_path; /* TCP on one interface, and nothing else */
    uint8_t zeros[6];
} ucx_card;

/* The members' addresses are whole, and agree with this rank's in all that they must. */
ddp_status ucx_cards_check(const job *joined, const ucx_card *own);

/* Only after the check. */
ucx_card ucx_card_of(const job_member *member);

static inline const void *ucx_worker_address_of(const job_member *member) {
    return (const char *)member->address + sizeof(ucx_card);
}

#endif
