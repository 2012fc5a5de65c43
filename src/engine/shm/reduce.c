/* Allreduce and reduce: rank r reduces slice r of every rank's chunk, and writes it to every
 * receiver's. */
#include "engine/shm/channel.h"

typedef struct {
    size_t begin, end;
} slice;

/* With many ranks, fewer and longer slices are faster than one for each. */
static slice own_slice(const channel *self, size_t length) {
    size_t shortest = self->size <= 4 ? CACHE_LINE : 16 * KIB;
    size_t fair = size_round_up(size_divide_up(length, (size_t)self->size), CACHE_LINE);
    size_t each = size_max(fair, shortest);
    size_t begin = size_min(each * (size_t)self->rank, length);
    return (slice){begin, size_min(begin + each, length)};
}

static size_t ring_step(const channel *self) { return self->ring_chunk; }

static size_t chunk_length(const channel *self, size_t chunk) {
    return size_min(self->chunk_bytes, self->call->bytes - chunk * self->chunk_bytes);
}

/* Where a chunk of one of a rank's buffers can be reached: in the buffer, or else in the ring. */
static char *chunk_in(const channel *self, int rank, char *buffer, size_t chunk) {
    if (buffer) return buffer + chunk * self->chunk_bytes;
    return self->buffers[rank].ring + (chunk & 1) * self->chunk_bytes;
}

/* This rank reduces its own slice straight from and to its buffers, so that skips the ring. */
static void copy_other_slices(channel *self, char *target, const char *source, size_t chunk) {
    size_t length = chunk_length(self, chunk);
    slice own = own_slice(self, length);
    reducer_copy(&self->reducer, target, source, own.begin);
    reducer_copy(&self->reducer, target + own.end, source + own.end, length - own.end);
}

static void stage(channel *self, size_t chunk) {
    copy_other_slices(self, chunk_in(self, self->rank, NULL, chunk),
                      (const char *)self->call->in + chunk * self->chunk_bytes, chunk);
}

static void unstage(channel *self, size_t chunk) {
    copy_other_slices(self, (char *)self->call->out + chunk * self->chunk_bytes,
                      chunk_in(self, self->rank, NULL, chunk), chunk);
}

static void run(channel *self, size_t chunk) {
    slice own = own_slice(self, chunk_length(self, chunk));
    if (own.begin == own.end) return;
    int targets = 0;
    for (int rank = 0; rank < self->size; rank++) {
        char *in = rank == self->rank ? (char *)self->call->in : self->buffers[rank].in;
        char *out = rank == self->rank ? self->call->out : self->buffers[rank].out;
        self->reducer.sources[rank] = chunk_in(self, rank, in, chunk) + own.begin;
        if (!collective_receives(self->call, rank)) continue;
        self->reducer.targets[targets++] = chunk_in(self, rank, out, chunk) + own.begin;
    }
    reducer_run_all(&self->reducer, self->call, self->size, own.end - own.begin, targets, true);
}

const algorithm shm_reduce_algorithm = {.writes_to_peers = true,
                                        .ring_step = ring_step,
                                        .stage = stage,
                                        .run = run,
                                        .unstage = unstage};
