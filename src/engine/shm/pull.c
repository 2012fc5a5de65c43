/* Broadcast and allgather: each rank copies from the sources into its own buffer. No rank writes to
 * another, so one that stalls cannot damage parameters later. */
#include "engine/shm/channel.h"

static bool is_source(const channel *self, int rank) {
    const signature *agreed = &self->call->signature;
    return agreed->kind == COLLECTIVE_ALLGATHER || rank == agreed->root;
}

static char *target_for(const channel *self, int rank) {
    bool gathers = self->call->signature.kind == COLLECTIVE_ALLGATHER;
    return (char *)self->call->out + (gathers ? (size_t)rank * self->bytes : 0);
}

static void run_inline(channel *self) {
    for (int rank = 0; rank < self->size; rank++) {
        if (!is_source(self, rank)) continue;
        const void *source = rank == self->rank ? self->call->in : payload_of(self, rank);
        counted_copy(self, target_for(self, rank), source, self->bytes);
    }
}

static void stage(channel *self, size_t chunk) {
    if (self->size == 1) return;
    counted_copy(self, chunk_in(self, self->rank, NULL, chunk),
                 (const char *)self->call->in + chunk * self->chunk_bytes,
                 chunk_length(self, chunk));
}

static void run(channel *self, size_t chunk) {
    /* Each rank starts with its own, so that they do not all read the same source at once. */
    for (int i = 0; i < self->size; i++) {
        int rank = (self->rank + i) % self->size;
        if (!is_source(self, rank)) continue;
        char *in = rank == self->rank ? (char *)self->call->in : self->buffers[rank].in;
        counted_copy(self, target_for(self, rank) + chunk * self->chunk_bytes,
                     chunk_in(self, rank, in, chunk), chunk_length(self, chunk));
    }
}

const algorithm shm_pull_algorithm = {
    .is_source = is_source, .run_inline = run_inline, .stage = stage, .run = run};
