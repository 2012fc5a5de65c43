/* The local work of a collective, which both engines share: reducing and copying blocks. */
#ifndef DDP_ENGINE_REDUCER_H
#define DDP_ENGINE_REDUCER_H

#include "base/numbers.h"
#include "engine/collective.h"

typedef struct traffic {
    uint64_t bytes_read, bytes_written;
} traffic;

/* The caller fills the arrays, which have an entry for each rank. A run may reorder them. */
typedef struct reducer {
    const kernel_set *kernels;
    traffic *traffic;
    const void **sources;
    void **targets;
    double *multipliers; /* by source; read only in a weighted run */
} reducer;

typedef struct reduce_order {
    size_t bytes;
    int source_count, target_count;
    ddp_op op;
    double divisor;   /* as in reduce_task */
    bool is_weighted; /* needs a fused pass in the call */
    bool
        counts_stats; /* in a weighted run: this is the final result, and no other rank counts it */
} reduce_order;

/* False if memory has run out. Free accepts a zeroed reducer, and one that failed. */
bool reducer_init(reducer *self, const kernel_set *kernels, int size);
void reducer_free(reducer *self);

void reducer_run(reducer *self, const collective *call, reduce_order how);

/* Reduces one source for each rank, as the call asks. */
void reducer_run_all(reducer *self, const collective *call, int size, size_t bytes,
                     int target_count, bool counts_stats);

/* Writes a receiver's whole output, from each sender's block for it in sources[sender]. */
void reducer_assemble(reducer *self, const collective *call, int rank, int size);

static inline void reducer_copy(reducer *self, void *target, const void *source, size_t bytes) {
    if (target == source || bytes == 0) return;
    kernels_copy(self->kernels, target, source, bytes);
    self->traffic->bytes_read += bytes;
    self->traffic->bytes_written += bytes;
}

#endif
