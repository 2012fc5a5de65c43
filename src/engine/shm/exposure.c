/* How the ranks reach each other's buffers: directly if they are shared, else through a ring. */
#include "engine/shm/channel.h"

/* Shared buffers need no chunks to be fast. These bound the time between signs of progress. */
#define SHARED_CHUNK (32 * MIB)

#define SMALL_CHUNK (32 * KIB)

/* With a root, one side idles until the other has staged its first chunk. */
static bool starts_small(const channel *self) {
    const collective_shape *shape = collective_shape_of(self->call);
    return !shape->reduces && (shape->root_sends || shape->root_receives);
}

static size_t count_chunks(const channel *self, size_t bytes) {
    size_t count = 0;
    span next = chunk_span(self, 0);
    while (next.offset < bytes && next.bytes < self->chunk_bytes) next = chunk_span(self, ++count);
    return next.offset < bytes ? count + size_divide_up(bytes - next.offset, next.bytes) : count;
}

/* Whether other ranks write this rank's output. */
static bool is_written(const channel *self, int rank) {
    return self->algorithm->writes_to_peers && collective_receives(self->call, rank);
}

static span *table_of(const channel *self, int rank) {
    return (void *)slot_of(self, rank)->payload;
}

static void publish_table(channel *self, slot *own) {
    span *table = table_of(self, self->rank);
    for (int to = 0; to < self->size; to++) table[to] = collective_outgoing(self->call, to);
    own->longest = collective_longest(table, self->size);
}

static void choose_chunks(channel *self) {
    self->chunk_bytes = self->algorithm->ring_step(self);
    self->first_chunk_bytes =
        size_min(self->chunk_bytes, starts_small(self) ? SMALL_CHUNK : SIZE_MAX);
}

ddp_status exposure_offer(channel *self, slot *own) {
    const collective *call = self->call;
    arena *memory = self->engine->arena;
    if (collective_is_varied(call) && collective_sends(call, self->rank)) publish_table(self, own);
    if (collective_is_read(self->call, self->rank))
        self->shared_in = arena_find(memory, call->in, self->in_bytes);
    if (is_written(self, self->rank)) self->shared_out = arena_find(memory, call->out, call->bytes);
    self->stages = collective_is_read(self->call, self->rank) && !self->shared_in;
    self->unstages = is_written(self, self->rank) && !self->shared_out;
    if (self->stages || self->unstages) {
        ddp_status status = ring_borrow(self->engine, &self->ring);
        if (status != DDP_OK) return status;
    }
    self->buffers[self->rank].ring = self->ring ? self->ring->block->data : NULL;
    choose_chunks(self);
    if (self->stages) self->algorithm->stage(self, 0);
    own->places = (buffer_places){
        .in = self->shared_in ? arena_block_offset_of(self->shared_in, call->in) : 0,
        .out = self->shared_out ? arena_block_offset_of(self->shared_out, call->out) : 0,
        .ring = self->ring ? self->ring->block->offset : 0};
    return DDP_OK;
}

static span packed_block(const channel *self, int from) {
    const packer packing = packer_of(self);
    return pack_find(&packing, pack_of(self, from));
}

static size_t bytes_sent_by(const channel *self, int from) {
    if (from == self->rank) return collective_outgoing(self->call, from).bytes;
    return has_packed(self, from) ? packed_block(self, from).bytes
                                  : table_of(self, from)[self->rank].bytes;
}

bool exposure_find_wrong_count(const channel *self, failure *cause) {
    const collective *call = self->call;
    if (!collective_is_varied(call) || !collective_receives(call, self->rank)) return false;
    for (int from = 0; from < self->size; from++) {
        if (!collective_sends(call, from)) continue;
        size_t sent = bytes_sent_by(self, from);
        size_t expected = collective_incoming(call, from).bytes;
        if (sent == expected) continue;
        failure_describe_counts(cause, self->team, call, self->number, from, sent, expected);
        return true;
    }
    return false;
}

static ddp_status resolve(channel *self, int rank, uint64_t place, span part, char **data) {
    *data = NULL;
    if (place == 0 || part.bytes == 0) return DDP_OK;
    return neighbours_resolve(self->engine->neighbours, self->team->job_ranks[rank],
                              place + part.offset, part.bytes, data);
}

/* The size is this rank's own, so that nothing in a peer's table can make it read further. */
static span block_from(const channel *self, int rank) {
    const collective *call = self->call;
    if (!collective_is_varied(call)) return collective_outgoing(call, self->rank);
    if (!collective_receives(call, self->rank) || !collective_sends(call, rank)) return (span){0};
    return (span){table_of(self, rank)[self->rank].offset, collective_incoming(call, rank).bytes};
}

static size_t longest_block(const channel *self) {
    if (!collective_is_varied(self->call)) return self->call->bytes;
    size_t longest = 0;
    for (int rank = 0; rank < self->size; rank++) {
        if (!collective_sends(self->call, rank)) continue;
        /* Any packed block fits the first chunk. */
        longest = size_max(longest, has_packed(self, rank) ? 1 : slot_of(self, rank)->longest);
    }
    return longest;
}

/* From the same slots every rank chooses the same chunks. */
ddp_status exposure_map(channel *self) {
    if (has_packed(self, self->rank)) {
        self->stages = self->unstages = false;
        choose_chunks(self);
    }
    bool any_ring = self->ring != NULL;
    for (int rank = 0; rank < self->size; rank++) {
        if (rank == self->rank) continue;
        if (has_packed(self, rank)) {
            self->buffers[rank].in = pack_of(self, rank) + packed_block(self, rank).offset;
            continue;
        }
        buffer_places places = slot_of(self, rank)->places;
        bool uses_ring = (!places.in && collective_is_read(self->call, rank)) ||
                         (!places.out && is_written(self, rank));
        any_ring |= uses_ring;
        rank_buffers *theirs = &self->buffers[rank];
        ddp_status status = resolve(self, rank, places.in, block_from(self, rank), &theirs->in);
        if (status == DDP_OK) {
            status = resolve(self, rank, places.out, (span){0, self->call->bytes}, &theirs->out);
        }
        if (status == DDP_OK && uses_ring) {
            status =
                resolve(self, rank, places.ring, (span){0, 2 * self->ring_chunk}, &theirs->ring);
        }
        if (status != DDP_OK) return status;
    }
    if (!any_ring) self->first_chunk_bytes = self->chunk_bytes = SHARED_CHUNK;
    self->chunk_count = count_chunks(self, longest_block(self));
    self->next_chunk = 0;
    return DDP_OK;
}

void exposure_release(channel *self) {
    if (self->shared_in) arena_block_release(self->shared_in);
    if (self->shared_out) arena_block_release(self->shared_out);
    if (self->ring) ring_return(self->engine, self->ring);
    self->shared_in = self->shared_out = NULL;
    self->ring = NULL;
}
