/* Takes one operation through its meetings. The algorithms move the data between them. */
#include "base/dtype.h"
#include "base/text.h"
#include "engine/shm/channel.h"

/* Shared buffers need no chunks to be fast. These bound the time between signs of progress. */
#define SHARED_CHUNK (32 * MIB)

static bool is_inline(const channel *self) { return self->bytes <= self->engine->inline_bytes; }

void operation_start(channel *self, collective *call, uint64_t number) {
    self->call = call;
    self->number = number;
    self->phase = PHASE_UNPUBLISHED;
    self->element_bytes = dtype_size(call->signature.dtype);
    self->bytes = call->signature.count * self->element_bytes;
    if (self->bytes == 0 || call->is_withdrawn) {
        self->algorithm = NULL;
    } else if (call->signature.kind == COLLECTIVE_ALLREDUCE) {
        self->algorithm = &shm_reduce_algorithm;
    } else {
        self->algorithm = &shm_pull_algorithm;
    }
}

static void release_buffers(channel *self) {
    if (self->shared_in) arena_block_release(self->shared_in);
    if (self->shared_out) arena_block_release(self->shared_out);
    if (self->ring) ring_return(self->engine, self->ring);
    self->shared_in = self->shared_out = NULL;
    self->ring = NULL;
}

void operation_abandon(channel *self) {
    if (self->shared_out) arena_block_detach(self->shared_out);
    if (self->ring) {
        arena_block_detach(self->ring->block);
        ring_destroy(self->ring);
        self->ring = NULL;
    }
    release_buffers(self);
}

static bool all_have_arrived(channel *self) {
    for (; self->arrived < self->size; self->arrived++) {
        if (self->arrived != self->rank && !has_arrived(self, self->arrived)) return false;
    }
    return true;
}

/* Only the last to arrive wakes the others: until then they have nothing to do. */
static engine_step arrive(channel *self, _Atomic uint64_t *word, uint64_t value) {
    atomic_store(word, value);
    self->arrived = 0;
    if (!all_have_arrived(self)) return STEP_MOVED;
    for (int rank = 0; rank < self->size; rank++) {
        if (rank != self->rank) doorbell_ring(neighbours_bell(self->engine->neighbours, rank));
    }
    return STEP_MOVED;
}

static uint64_t offset_of(const arena_block *block, const void *data) {
    return block ? block->offset + (uint64_t)((const char *)data - block->data) : 0;
}

/* Shows the other ranks this rank's shared buffers, and stages the start of a private one. */
static ddp_status expose_buffers(channel *self, buffer_places *places) {
    const collective *call = self->call;
    arena *own = self->engine->arena;
    bool is_read = self->algorithm->is_source(self, self->rank);
    bool is_written = self->algorithm->writes_to_peers;
    if (is_read) self->shared_in = arena_find(own, call->in, self->bytes);
    if (is_written) self->shared_out = arena_find(own, call->out, self->bytes);
    bool stages = is_read && !self->shared_in;
    if (stages || (is_written && !self->shared_out)) {
        ddp_status status = ring_borrow(self->engine, &self->ring);
        if (status != DDP_OK) return status;
    }
    self->buffers[self->rank] = (rank_buffers){.in = self->shared_in ? (char *)call->in : NULL,
                                               .out = self->shared_out ? call->out : NULL,
                                               .ring = self->ring ? self->ring->block->data : NULL};
    self->chunk_bytes = self->engine->ring_chunk;
    if (stages) self->algorithm->stage(self, 0);
    *places = (buffer_places){.in = offset_of(self->shared_in, call->in),
                              .out = offset_of(self->shared_out, call->out),
                              .ring = self->ring ? self->ring->block->offset : 0};
    return DDP_OK;
}

static engine_step fail_here(channel *self, ddp_status status, failure *cause) {
    failure_begin(cause, status, self->rank, self->call, self->number);
    failure_append_rank(cause, self->engine->job, self->rank);
    failure_append(cause, " failed: %s", status_message());
    return STEP_FAILED;
}

static engine_step publish_signature(channel *self, failure *cause) {
    const collective *call = self->call;
    slot *own = slot_of(self, self->rank);
    if (call->label[0]) text_copy(own->label, sizeof own->label, call->label);
    if (self->algorithm && !is_inline(self)) {
        ddp_status status = expose_buffers(self, &own->places);
        if (status != DDP_OK) return fail_here(self, status, cause);
    } else if (self->algorithm && self->algorithm->is_source(self, self->rank)) {
        counted_copy(self, payload_of(self, self->rank), call->in, self->bytes);
    }
    own->signature = call->signature;
    own->is_withdrawn = call->is_withdrawn;
    self->phase = PHASE_SIGNATURE;
    return arrive(self, &own->number, self->number);
}

static ddp_status resolve_if(channel *self, bool is_needed, int rank, uint64_t offset, size_t bytes,
                             char **data) {
    if (!is_needed) return DDP_OK;
    return neighbours_resolve(self->engine->neighbours, rank, offset, bytes, data);
}

/* Maps what the others exposed. From the same slots every rank chooses the same chunks. */
static ddp_status plan_chunks(channel *self) {
    bool any_ring = self->ring != NULL;
    for (int rank = 0; rank < self->size; rank++) {
        if (rank == self->rank) continue;
        buffer_places places = slot_of(self, rank)->places;
        bool uses_ring = (!places.in && self->algorithm->is_source(self, rank)) ||
                         (!places.out && self->algorithm->writes_to_peers);
        any_ring |= uses_ring;
        rank_buffers *theirs = &self->buffers[rank];
        *theirs = (rank_buffers){0};
        ddp_status status = resolve_if(self, places.in, rank, places.in, self->bytes, &theirs->in);
        if (status == DDP_OK) {
            status = resolve_if(self, places.out, rank, places.out, self->bytes, &theirs->out);
        }
        if (status == DDP_OK) {
            status = resolve_if(self, uses_ring, rank, places.ring, 2 * self->engine->ring_chunk,
                                &theirs->ring);
        }
        if (status != DDP_OK) return status;
    }
    self->chunk_bytes = any_ring ? self->engine->ring_chunk : SHARED_CHUNK;
    self->chunk_count = size_divide_up(self->bytes, self->chunk_bytes);
    self->next_chunk = 0;
    return DDP_OK;
}

/* A rank that failed may have changed its buffers under us, so this check follows the last read. */
static engine_step complete(channel *self, failure *cause) {
    int departed = find_departed(self);
    if (departed >= 0) {
        diagnose_departure(self, departed, cause);
        return STEP_FAILED;
    }
    release_buffers(self);
    return STEP_DONE;
}

static engine_step run_round(channel *self, failure *cause) {
    const algorithm *steps = self->algorithm;
    const rank_buffers *own = &self->buffers[self->rank];
    size_t chunk = self->next_chunk++;
    if (chunk < self->chunk_count) steps->run(self, chunk);
    /* These two use the same half of the ring, which no other rank touches in this round. */
    if (chunk > 0 && steps->unstage && !own->out) steps->unstage(self, chunk - 1);
    if (chunk + 1 < self->chunk_count && steps->is_source(self, self->rank) && !own->in) {
        steps->stage(self, chunk + 1);
    }
    if (chunk == self->chunk_count) return complete(self, cause);
    self->phase = PHASE_ROUNDS;
    return arrive(self, &self->mailboxes[self->rank]->round, ++self->round);
}

static engine_step accept_signatures(channel *self, failure *cause) {
    collective *call = self->call;
    for (int rank = 0; rank < self->size; rank++) {
        if (rank == self->rank) continue;
        const slot *theirs = slot_of(self, rank);
        if (memcmp(&theirs->signature, &call->signature, sizeof call->signature) != 0) {
            diagnose_mismatch(self, cause);
            return STEP_FAILED;
        }
        if (theirs->is_withdrawn) call->is_withdrawn = true;
    }
    if (!self->algorithm || call->is_withdrawn) return complete(self, cause);
    if (is_inline(self)) {
        self->algorithm->run_inline(self);
        return complete(self, cause);
    }
    ddp_status status = plan_chunks(self);
    return status == DDP_OK ? run_round(self, cause) : fail_here(self, status, cause);
}

engine_step operation_advance(channel *self, traffic *moved, failure *cause) {
    self->traffic = moved;
    if (self->phase == PHASE_UNPUBLISHED) return publish_signature(self, cause);
    if (all_have_arrived(self)) {
        return self->phase == PHASE_ROUNDS ? run_round(self, cause)
                                           : accept_signatures(self, cause);
    }
    int departed = find_departed(self);
    if (departed < 0) return STEP_BLOCKED;
    diagnose_departure(self, departed, cause);
    return STEP_FAILED;
}
