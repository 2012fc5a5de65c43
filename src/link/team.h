/* The ranks of one communicator: who they are in the job, and how they lie on hosts. */
#ifndef DDP_LINK_TEAM_H
#define DDP_LINK_TEAM_H

#include "control/join.h"

/* Hosts are numbered in the order of their first ranks. */
typedef struct topology {
    int32_t host_count;
    int32_t fewest, most;    /* ranks on one host */
    const int32_t *host_of;  /* by rank */
    const int32_t *by_host;  /* the ranks, ordered by host and then by rank */
    const int32_t *position; /* by rank: its index in by_host */
    const int32_t *start;    /* by host, and one more: the index in by_host of its first rank */
} topology;

typedef struct team {
    const job *job;
    int32_t rank, size;
    int32_t *job_ranks; /* by rank */
    topology hosts;
    topology flat; /* as if each rank had a host of its own */
} team;

/* `job_ranks` are distinct and include this rank; NULL means the whole job, in order. */
ddp_status team_init(team *self, const job *joined, const int32_t *job_ranks, int32_t size);

/* Accepts a zeroed team. */
void team_free(team *self);

/* The rank here of a rank of the job, or -1. */
static inline int team_find(const team *self, int job_rank) {
    for (int rank = 0; rank < self->size; rank++) {
        if (self->job_ranks[rank] == job_rank) return rank;
    }
    return -1;
}

static inline int topology_host_size(const topology *self, int host) {
    return self->start[host + 1] - self->start[host];
}

/* The rank that has the given place on a host, counted from 0. */
static inline int topology_rank_at(const topology *self, int host, int place) {
    return self->by_host[self->start[host] + place];
}

static inline int topology_place_of(const topology *self, int rank) {
    return self->position[rank] - self->start[self->host_of[rank]];
}

#endif
