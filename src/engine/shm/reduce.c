/* Allreduce: rank r reduces slice r of every rank's chunk, and writes it to every rank's. */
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

/* Reduces self->sources, one for each rank, into the first entries of self->targets. */
static void reduce(channel *self, size_t bytes, int target_count, bool counts_stats) {
    const collective *call = self->call;
    reduce_task task = {.dtype = call->signature.dtype,
                        .op = call->signature.op,
                        .count = bytes >> __builtin_ctzl(self->element_bytes),
                        .source_count = self->size,
                        .target_count = target_count,
                        .sources = self->sources,
                        .targets = self->targets};
    reduce_stats ignored = {0};
    if (call->fused) {
        task.multipliers = self->multipliers;
        task.stats = counts_stats ? &call->fused->stats : &ignored;
        task.source_count = 0;
        for (int rank = 0; rank < self->size; rank++) {
            if (call->fused->multipliers[rank] == 0) continue;
            self->multipliers[task.source_count] = call->fused->multipliers[rank];
            self->sources[task.source_count++] = self->sources[rank];
        }
    }
    if (task.source_count > 0) {
        kernels_reduce(self->engine->kernels, &task);
    } else {
        for (int i = 0; i < target_count; i++) memset(self->targets[i], 0, bytes);
    }
    self->traffic->bytes_read += bytes * (size_t)task.source_count;
    self->traffic->bytes_written += bytes * (size_t)target_count;
}

static bool is_source(const channel *self, int rank) {
    (void)self;
    (void)rank;
    return true;
}

static void run_inline(channel *self) {
    for (int rank = 0; rank < self->size; rank++) self->sources[rank] = payload_of(self, rank);
    self->sources[self->rank] = self->call->in;
    self->targets[0] = self->call->out;
    reduce(self, self->bytes, 1, self->rank == 0);
}

/* This rank reduces its own slice straight from and to its buffers, so that skips the ring. */
static void copy_other_slices(channel *self, char *target, const char *source, size_t chunk) {
    size_t length = chunk_length(self, chunk);
    slice own = own_slice(self, length);
    counted_copy(self, target, source, own.begin);
    counted_copy(self, target + own.end, source + own.end, length - own.end);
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
    for (int rank = 0; rank < self->size; rank++) {
        char *in = rank == self->rank ? (char *)self->call->in : self->buffers[rank].in;
        char *out = rank == self->rank ? self->call->out : self->buffers[rank].out;
        self->sources[rank] = chunk_in(self, rank, in, chunk) + own.begin;
        self->targets[rank] = chunk_in(self, rank, out, chunk) + own.begin;
    }
    reduce(self, own.end - own.begin, self->size, true);
}

const algorithm shm_reduce_algorithm = {.writes_to_peers = true,
                                        .is_source = is_source,
                                        .run_inline = run_inline,
                                        .stage = stage,
                                        .run = run,
                                        .unstage = unstage};
