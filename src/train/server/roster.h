/* At commit: the workers agree on who their servers are, and on each one's share. */
#ifndef DDP_TRAIN_SERVER_ROSTER_H
#define DDP_TRAIN_SERVER_ROSTER_H

#include "train/server/worker.h"

/* What each rank tells the others. */
typedef struct offer {
    uint64_t nonce;  /* names a server that it runs; rank 0's names the set too */
    uint64_t secret; /* rank 0's is the shared servers' token in a job that has none */
    uint64_t data_offset, board_offset;
    int64_t shared_servers; /* or SHARED_SERVERS_AUTO */
    uint64_t list_bytes;
} offer;

typedef struct roster {
    worker *self;
    const ddp_comm *comm;
    offer *offers;
    char *lists; /* by rank, each in list_bytes */
    size_t list_bytes;
    int64_t *weights;
    int32_t *news; /* for roster_agree: a word on failure, and a port for each server */
    char own_token[24];
    waiter wait;
} roster;

/* Checks this rank's settings, before any exchange. */
ddp_status roster_check(const ddp_buckets *set);

/* Collective: fills `offers` and `lists`. */
ddp_status roster_share_wishes(roster *all);

/* Makes the worker's links, and `weights`, which are the same on every rank. */
ddp_status roster_list_servers(roster *all);

/* Collective: gives every rank the outcome of the first that has failed, and the greatest of each
 * port, which follow the first word of `news`. */
ddp_status roster_agree(const roster *all, ddp_status own, int32_t *news, size_t port_count);
ddp_status roster_agree_on_outcome(const roster *all, ddp_status own);

/* Zeroed, and with one element to spare. */
ddp_status roster_allocate(void **array, size_t count, size_t size);

#endif
