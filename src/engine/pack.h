/* A rank's small blocks of a varied operation, in a form that can travel with its signature.
 *
 * No rank knows the others' sizes, so each packs if its own blocks fit, and the first exchange is
 * the only one if all have. A pack is where each block ends, and then the blocks without gaps. */
#ifndef DDP_ENGINE_PACK_H
#define DDP_ENGINE_PACK_H

#include "engine/reducer.h"

/* Equal on all ranks, but for `rank`. */
typedef struct packer {
    const collective *call;
    int rank, size;
    size_t block_limit, capacity; /* in bytes; the second is at most UINT16_MAX */
} packer;

/* The size of this rank's pack, or 0 if it would be too large. */
size_t pack_measure(const packer *self);
void pack_write(const packer *self, reducer *copier, char *pack);

/* These stay within the capacity, whatever a peer has put in its pack. */
size_t pack_length(const packer *self, const char *pack);
/* Where in the pack the block for this rank lies. */
span pack_find(const packer *self, const char *pack);

/* Writes the output, given each other sender's pack in sources[sender]. False, with
 * nothing written, if a block is not of the size that this rank expects. */
bool pack_deliver(const packer *self, reducer *assembler);

#endif
