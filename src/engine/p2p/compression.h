/* The arithmetic of a pipeline whose float32 pieces cross the network in 16 bits. */
#ifndef DDP_ENGINE_P2P_COMPRESSION_H
#define DDP_ENGINE_P2P_COMPRESSION_H

#include "engine/p2p/channel.h"

/* Rounds a piece's `values`, which it may overwrite, into `packed`. A host does this once for each
 * piece, so one residual for each element serves both its own part and the result that it owns. */
void compression_pack(channel *self, const piece *part, char *values, char *packed);

void compression_add(channel *self, const piece *part, const char *packed, char *total);

/* Into the piece's output. `stats` may be null. */
void compression_unpack(channel *self, const piece *part, const char *packed, reduce_stats *stats);

#endif
