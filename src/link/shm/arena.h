/* The memory that a rank shares with its neighbours, and the blocks that are allocated from it.
 * All functions are thread-safe. */
#ifndef DDP_LINK_SHM_ARENA_H
#define DDP_LINK_SHM_ARENA_H

#include <stdbool.h>

#include "ddp_abi.h"
#include "link/shm/arena_file.h"

typedef struct arena arena;

/* Whole pages. It keeps its arena alive. */
typedef struct arena_block {
    char *data;
    uint64_t offset; /* in the file: how a neighbour names it */
    size_t bytes;
    /* Private to arena.c: */
    arena *owner;
    int references;
    bool users; /* from ddp_mem_alloc, and not freed yet */
    bool detached;
} arena_block;

ddp_status arena_create(arena **created);
void arena_release(arena *self);

int arena_fd(const arena *self);
arena_header *arena_get_header(const arena *self);

/* True in a forked child, where nothing of the arena may be used but its blocks' bytes. */
bool arena_is_inherited(const arena *self);

/* A zeroed block with one reference. */
ddp_status arena_allocate(arena *self, size_t bytes, arena_block **block);
void arena_block_release(arena_block *block);

/* Whether the caller's reference is the only one left, so that nobody has a use for the block. */
bool arena_block_is_unused(const arena_block *block);

/* In place of the last release: leaves the bytes as they are for as long as anyone has the file. */
void arena_block_forget(arena_block *block);

/* Allocation for users, who name a block by its address. */
ddp_status arena_allocate_for_user(arena *self, size_t bytes, void **data);
ddp_status arena_free_for_user(void *data);

/* A new reference to the shared block that holds the whole range, or NULL. */
arena_block *arena_find(arena *self, const void *data, size_t bytes);

/* Makes the block a private copy at the same address, out of reach of a neighbour that stalled in
 * a failed operation and may yet write. Its place in the file is never used again. */
void arena_block_detach(arena_block *block);

/* If so, what neighbours have written to it may be lost. */
bool arena_block_is_detached(const arena_block *block);

/* How a neighbour names an address in the block. */
static inline uint64_t arena_block_offset_of(const arena_block *block, const void *data) {
    return block->offset + (uint64_t)((const char *)data - block->data);
}

#endif
