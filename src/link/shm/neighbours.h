/* This rank's view of the arenas of the ranks on its host, its own included. Thread-safe. */
#ifndef DDP_LINK_SHM_NEIGHBOURS_H
#define DDP_LINK_SHM_NEIGHBOURS_H

#include "control/join.h"
#include "link/shm/arena.h"

typedef struct neighbours neighbours;

/* Takes over the members' descriptors, also on failure. */
ddp_status neighbours_create(arena *own, const job *joined, neighbours **created);
void neighbours_destroy(neighbours *self);

doorbell *neighbours_bell(const neighbours *self, int rank);

/* The address here of a range of another rank's file, which is checked and mapped if need be. */
ddp_status neighbours_resolve(neighbours *self, int rank, uint64_t offset, size_t bytes,
                              char **data);

bool neighbours_has_exited(const neighbours *self, int rank);

/* Whether the ranks are more than the CPUs that they may use. */
bool neighbours_are_crowded(const neighbours *self);

#endif
