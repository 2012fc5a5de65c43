/* Every collective but allreduce and reduce: each receiver reads its blocks from the senders, and
 * copies or reduces them into its own buffer. No rank writes to another, so one that stalls cannot
 * damage parameters later. */
#include "engine/shm/channel.h"

/* A chunk of the ring has a lane for each receiver that gets a block of its own. */
static size_t lane_bytes(const channel *self) {
    if (!collective_shape_of(self->call)->deals) return self->ring_chunk;
    return self->ring_chunk / (size_t)self->size / CACHE_LINE * CACHE_LINE;
}

static char *lane_of(const channel *self, int from, int to, size_t chunk) {
    size_t lane = collective_shape_of(self->call)->deals ? (size_t)to : 0;
    return self->buffers[from].ring + (chunk & 1) * self->ring_chunk + lane * self->chunk_bytes;
}

static size_t length_of(const channel *self, span block, size_t chunk) {
    span part = chunk_span(self, chunk);
    return part.offset < block.bytes ? size_min(part.bytes, block.bytes - part.offset) : 0;
}

static const char *own_part(const channel *self, int to, size_t chunk) {
    return (const char *)self->call->in + collective_outgoing(self->call, to).offset +
           chunk_span(self, chunk).offset;
}

static void stage(channel *self, size_t chunk) {
    bool deals = collective_shape_of(self->call)->deals;
    for (int to = 0; to < self->size; to++) {
        if (to == self->rank || !collective_receives(self->call, to)) continue;
        size_t length = length_of(self, collective_outgoing(self->call, to), chunk);
        if (length == 0) continue;
        reducer_copy(&self->reducer, lane_of(self, self->rank, to, chunk),
                     own_part(self, to, chunk), length);
        if (!deals) return;
    }
}

static const char *part_from(const channel *self, int from, size_t chunk) {
    if (from == self->rank) return own_part(self, from, chunk);
    const char *shared = self->buffers[from].in;
    return shared ? shared + chunk_span(self, chunk).offset
                  : lane_of(self, from, self->rank, chunk);
}

static void reduce(channel *self, size_t chunk) {
    size_t length = length_of(self, collective_incoming(self->call, 0), chunk);
    if (length == 0) return;
    for (int from = 0; from < self->size; from++) {
        self->reducer.sources[from] = part_from(self, from, chunk);
    }
    self->reducer.targets[0] = (char *)self->call->out + chunk_span(self, chunk).offset;
    reducer_run_all(&self->reducer, self->call, self->size, length, 1, true);
}

static void run(channel *self, size_t chunk) {
    const collective *call = self->call;
    if (!collective_receives(call, self->rank)) return;
    if (collective_shape_of(call)->reduces) {
        reduce(self, chunk);
        return;
    }
    /* Each rank starts with its own, so that they do not all read the same source at once. */
    for (int i = 0; i < self->size; i++) {
        int from = (self->rank + i) % self->size;
        span block = collective_incoming(call, from);
        size_t length = collective_sends(call, from) ? length_of(self, block, chunk) : 0;
        if (length == 0) continue;
        reducer_copy(&self->reducer,
                     (char *)call->out + block.offset + chunk_span(self, chunk).offset,
                     part_from(self, from, chunk), length);
    }
}

const algorithm shm_pull_algorithm = {.ring_step = lane_bytes, .stage = stage, .run = run};
