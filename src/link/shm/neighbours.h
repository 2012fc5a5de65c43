/* This rank's view of the arenas of the ranks on its host, its own included. Ranks are those of
 * the job. Thread-safe. */
#ifndef DDP_LINK_SHM_NEIGHBOURS_H
#define DDP_LINK_SHM_NEIGHBOURS_H

#include "control/join.h"
#include "link/shm/arena.h"

typedef struct neighbours neighbours;

/* Takes over the members' descriptors, also on failure. */
ddp_status neighbours_create(arena *own, const job *joined, neighbours **created);
void neighbours_destroy(neighbours *self);

int neighbours_count(const neighbours *self);

/* A rank's place on this host, counted from 0 in rank order, or -1 for one on another host. The
 * functions below take only ranks that have one. */
int neighbours_place(const neighbours *self, int rank);

arena_header *neighbours_header(const neighbours *self, int rank);

static inline doorbell *neighbours_bell(const neighbours *self, int rank) {
    return &neighbours_header(self, rank)->bell;
}

/* The address here of a range of another rank's file, which is checked and mapped if need be. */
ddp_status neighbours_resolve(neighbours *self, int rank, uint64_t offset, size_t bytes,
                              char **data);

bool neighbours_has_exited(const neighbours *self, int rank);

/* Whether the ranks are more than the CPUs that they may use. The same on all of them. */
bool neighbours_are_crowded(const neighbours *self);

#endif
