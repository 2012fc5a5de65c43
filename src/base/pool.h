/* Keeps freed memory for reuse, so that steady traffic allocates none. Not thread-safe. */
#ifndef DDP_BASE_POOL_H
#define DDP_BASE_POOL_H

#include <stdbool.h>
#include <stddef.h>

/* Starts zeroed. */
typedef struct pool {
    struct pool_piece *spare[64]; /* by the logarithm of their size */
    size_t spare_bytes;
    bool keeps_all; /* and not just a few megabytes */
} pool;

/* NULL if memory has run out. */
void *pool_take(pool *self, size_t bytes);

/* Accepts NULL. */
void pool_give(pool *self, void *data);

void pool_empty(pool *self);

#endif
