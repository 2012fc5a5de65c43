/* Takes one operation through its meetings. The algorithms move the data between them. */
#include "base/text.h"
#include "engine/shm/channel.h"

void operation_start(channel *self, collective *call, uint64_t number) {
    const collective_shape *shape = collective_shape_of(call);
    self->call = call;
    self->number = number;
    self->phase = PHASE_UNPUBLISHED;
    atomic_store_explicit(&self->mailboxes[self->rank]->waited, call->waited, memory_order_relaxed);
    self->in_bytes = collective_in_bytes(call, self->size);
    size_t limit = call->fused ? self->fused_inline_bytes : self->inline_bytes;
    self->is_inline = !collective_is_varied(call) && call->bytes <= limit &&
                      self->in_bytes <= MAILBOX_PAYLOAD_BYTES;
    self->algorithm = shape->reduces && !shape->deals ? &shm_reduce_algorithm : &shm_pull_algorithm;
    if (!collective_has_data(call)) self->algorithm = NULL;
}

void operation_abandon(channel *self) {
    if (self->shared_out) arena_block_detach(self->shared_out);
    if (self->ring) {
        arena_block_detach(self->ring->block);
        ring_destroy(self->ring);
        self->ring = NULL;
    }
    exposure_release(self);
}

static void prefetch_for_writing(const void *data) {
#if defined(__x86_64__)
    /* The built-in function would only read, unless the whole file were built for newer CPUs. */
    __asm__("prefetchw %0" : : "m"(*(const char *)data));
#else
    __builtin_prefetch(data, 1);
#endif
}

/* All ranks are past the last operation, so none reads its slot any more. Owning that now spares
 * the next one, which tends to be as large as this, a trip to their caches. */
static void claim_next_slot(const channel *self) {
    enum { MOST_BYTES = 32 * CACHE_LINE }; /* more gains nothing */
    const slot *next = &self->mailboxes[self->rank]->slots[~self->number & 1];
    prefetch_for_writing(next);
    if (self->posted_bytes <= sizeof next->tiny_payload) return;
    for (size_t at = 0; at < size_min(self->posted_bytes, MOST_BYTES); at += CACHE_LINE)
        prefetch_for_writing(next->payload + at);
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
        if (rank != self->rank) doorbell_ring(bell_of(self, rank));
    }
    return STEP_MOVED;
}

static engine_step fail_here(channel *self, ddp_status status, failure *cause) {
    failure_describe_local(cause, status, self->team, self->call, self->number);
    return STEP_FAILED;
}

/* False if this rank's blocks are too large. */
static bool offer_pack(channel *self, slot *own) {
    const packer packing = packer_of(self);
    self->posted_bytes = pack_measure(&packing);
    if (self->posted_bytes == 0) return false;
    /* Before the first write, at which the waiting ranks lose their copy of the line. */
    uint32_t balance = (uint32_t)collective_balance(self->call, self->rank, self->size);
    pack_write(&packing, &self->reducer, slot_payload(own, self->posted_bytes));
    own->balance = balance;
    return true;
}

static engine_step publish_signature(channel *self, failure *cause) {
    const collective *call = self->call;
    slot *own = slot_of(self, self->rank);
    if (call->label[0]) text_copy(own->label, sizeof own->label, call->label);
    self->posted_bytes = 0;
    bool is_packed = self->algorithm && collective_is_varied(call) && offer_pack(self, own);
    if (self->algorithm && !self->is_inline && !is_packed) {
        ddp_status status = exposure_offer(self, own);
        if (status != DDP_OK) return fail_here(self, status, cause);
    } else if (self->algorithm && self->is_inline && collective_is_read(self->call, self->rank)) {
        self->posted_bytes = self->in_bytes;
        reducer_copy(&self->reducer, payload_of(self, self->rank), call->in, self->in_bytes);
    }
    own->packed_bytes = is_packed ? (uint16_t)self->posted_bytes : 0;
    own->signature = call->signature;
    own->is_withdrawn = call->is_withdrawn;
    self->phase = PHASE_SIGNATURE;
    return arrive(self, &own->number, self->number);
}

static void run_inline(channel *self) {
    const collective *call = self->call;
    if (!collective_receives(call, self->rank)) return;
    size_t offset = collective_outgoing(call, self->rank).offset;
    for (int rank = 0; rank < self->size; rank++) {
        self->reducer.sources[rank] = payload_of(self, rank) + offset;
    }
    if (collective_sends(call, self->rank)) {
        self->reducer.sources[self->rank] = (const char *)call->in + offset;
    }
    reducer_assemble(&self->reducer, call, self->rank, self->size);
}

/* False if some rank has no pack. Or if some counts differ: a second meeting then keeps their
 * sender until it is told. */
static bool run_packed(channel *self) {
    uint32_t balance = 0;
    for (int rank = 0; rank < self->size; rank++) {
        if (!has_packed(self, rank)) return false;
        balance += slot_of(self, rank)->balance;
        self->reducer.sources[rank] = pack_of(self, rank);
    }
    const packer packing = packer_of(self);
    return balance == 0 && pack_deliver(&packing, &self->reducer);
}

/* A rank that failed may have changed its buffers under us, so this check follows the last read. */
static engine_step complete(channel *self, failure *cause) {
    int departed = find_departed(self);
    if (departed >= 0) {
        diagnose_departure(self, departed, cause);
        return STEP_FAILED;
    }
    if (self->shared_out && arena_block_is_detached(self->shared_out)) {
        status_set_message("its output lies in memory that another, failed communicator was using. "
                           "Give each communicator memory of its own.");
        return fail_here(self, DDP_ERROR_ABORTED, cause);
    }
    if (!self->is_inline) exposure_release(self);
    claim_next_slot(self);
    return STEP_DONE;
}

/* Not inlined, so that small operations need not set up its frame. */
__attribute__((noinline)) static engine_step run_round(channel *self, failure *cause) {
    const algorithm *steps = self->algorithm;
    size_t chunk = self->next_chunk++;
    if (chunk < self->chunk_count) steps->run(self, chunk);
    /* These two use the same half of the ring, which no other rank touches in this round. */
    if (chunk > 0 && self->unstages) steps->unstage(self, chunk - 1);
    if (chunk + 1 < self->chunk_count && self->stages) steps->stage(self, chunk + 1);
    if (chunk == self->chunk_count) return complete(self, cause);
    self->phase = PHASE_ROUNDS;
    return arrive(self, &self->mailboxes[self->rank]->round, ++self->round);
}

static engine_step accept_signatures(channel *self, failure *cause) {
    collective *call = self->call;
    for (int rank = 0; rank < self->size; rank++) {
        if (rank == self->rank) continue;
        const slot *theirs = slot_of(self, rank);
        if (!signature_equals(&theirs->signature, &call->signature)) {
            diagnose_mismatch(self, cause);
            return STEP_FAILED;
        }
        if (theirs->is_withdrawn) call->is_withdrawn = true;
    }
    if (!self->algorithm || call->is_withdrawn) return complete(self, cause);
    if (self->is_inline) {
        run_inline(self);
        return complete(self, cause);
    }
    if (run_packed(self)) return complete(self, cause);
    if (exposure_find_wrong_count(self, cause)) return STEP_FAILED;
    ddp_status status = exposure_map(self);
    return status == DDP_OK ? run_round(self, cause) : fail_here(self, status, cause);
}

engine_step operation_advance(channel *self, traffic *moved, failure *cause) {
    self->reducer.traffic = moved;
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
