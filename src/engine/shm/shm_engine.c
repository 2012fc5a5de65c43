/* The lives of the engine, its channels and its rings. */
#include <errno.h>
#include <stdlib.h>

#include "engine/shm/channel.h"

ddp_status ring_borrow(shm_engine *owner, ring **borrowed) {
    pthread_mutex_lock(&owner->lock);
    *borrowed = owner->idle_rings;
    if (*borrowed) owner->idle_rings = (*borrowed)->next;
    pthread_mutex_unlock(&owner->lock);
    if (*borrowed) return DDP_OK;

    ring *made = malloc(sizeof *made);
    if (!made) return status_fail_errno(ENOMEM, "Cannot allocate a ring");
    ddp_status status = arena_allocate(owner->arena, 2 * owner->ring_chunk, &made->block);
    if (status == DDP_OK) {
        *borrowed = made;
    } else {
        free(made);
    }
    return status;
}

void ring_return(shm_engine *owner, ring *borrowed) {
    pthread_mutex_lock(&owner->lock);
    borrowed->next = owner->idle_rings;
    owner->idle_rings = borrowed;
    pthread_mutex_unlock(&owner->lock);
}

void ring_destroy(ring *self) {
    arena_block_release(self->block);
    free(self);
}

static void free_channel(channel *self) {
    if (self->block) arena_block_release(self->block);
    free((void *)self->mailboxes);
    free(self->buffers);
    reducer_free(&self->reducer);
    free(self);
}

static size_t ring_chunk_for(int ranks) { return size_max(128 * KIB, (size_t)ranks * 16 * KIB); }

/* Inline, every rank reads every payload: one meeting, but `ranks` times the reading. Where ranks
 * share CPUs, a meeting costs each of them a turn. */
static size_t inline_bytes_for(const shm_engine *owner, size_t ranks, bool is_crowded) {
    if (owner->inline_bytes) return size_min(owner->inline_bytes, MAILBOX_PAYLOAD_BYTES);
    if (is_crowded) return size_min(MAILBOX_PAYLOAD_BYTES, size_max(128 * KIB / ranks, 256));
    return ranks <= 2 ? 4 * KIB : size_min(2 * KIB, size_max(32 * KIB / ranks, 256));
}

static channel *allocate_channel(shm_engine *owner, uint64_t id, const team *ranks) {
    channel *self = malloc(sizeof *self);
    if (!self) return NULL;
    size_t size = (size_t)ranks->size;
    *self = (channel){.engine = owner,
                      .team = ranks,
                      .rank = ranks->rank,
                      .size = ranks->size,
                      .inline_bytes = inline_bytes_for(owner, size, owner->is_crowded),
                      .fused_inline_bytes = inline_bytes_for(owner, size, false),
                      .ring_chunk = ring_chunk_for(ranks->size),
                      .id = id,
                      .mailboxes = (mailbox **)calloc(size, sizeof *self->mailboxes),
                      .buffers = calloc(size, sizeof *self->buffers)};
    if (reducer_init(&self->reducer, owner->kernels, self->size) && self->mailboxes &&
        self->buffers) {
        return self;
    }
    free_channel(self);
    return NULL;
}

/* A mailbox is only ever reused as a mailbox, so another id there means that its owner has left.
 * Of a channel that never connected, nobody knows who may still look. */
static bool all_have_left(const channel *self) {
    for (int rank = 0; self->is_connected && rank < self->size; rank++) {
        const mailbox *box = self->mailboxes[rank];
        if (atomic_load(&box->first_unserved) == 0 && atomic_load(&box->id) == self->id) {
            return false;
        }
    }
    return self->is_connected;
}

static arena_block *reuse_mailbox(shm_engine *owner) {
    pthread_mutex_lock(&owner->lock);
    channel **link = &owner->closed;
    while (*link && !((*link)->block && all_have_left(*link))) link = &(*link)->next_closed;
    channel *closed = *link;
    if (closed) *link = closed->next_closed;
    pthread_mutex_unlock(&owner->lock);
    if (!closed) return NULL;
    arena_block *block = closed->block;
    closed->block = NULL;
    free_channel(closed);
    return block;
}

static ddp_status map_mailbox(channel *self, int rank, channel_address address) {
    char *data = NULL;
    ddp_status status = neighbours_resolve(self->engine->neighbours, self->team->job_ranks[rank],
                                           address, sizeof(mailbox), &data);
    self->mailboxes[rank] = (void *)data;
    return status;
}

static ddp_status connect_channel(channel *self, const channel_address *by_rank) {
    for (int rank = 0; rank < self->size; rank++) {
        if (rank == self->rank) continue;
        ddp_status status = map_mailbox(self, rank, by_rank ? by_rank[rank] : ARENA_ROOT_OFFSET);
        if (status != DDP_OK) return status;
    }
    self->is_connected = true;
    return DDP_OK;
}

static ddp_status give_mailbox(channel *self, uint64_t id) {
    arena *own = self->engine->arena;
    if (id == 0) {
        self->mailboxes[self->rank] = (void *)((char *)arena_get_header(own) + ARENA_ROOT_OFFSET);
        return connect_channel(self, NULL);
    }
    self->block = reuse_mailbox(self->engine);
    if (!self->block) {
        ddp_status status = arena_allocate(own, sizeof(mailbox), &self->block);
        if (status != DDP_OK) return status;
    }
    mailbox *box = (void *)self->block->data;
    atomic_store(&box->id, id);
    atomic_store(&box->first_unserved, 0);
    atomic_store(&box->round, 0);
    atomic_store(&box->waited, 0);
    atomic_store(&box->slots[0].number, 0);
    atomic_store(&box->slots[1].number, 0);
    self->mailboxes[self->rank] = box;
    return DDP_OK;
}

static ddp_status open_channel(engine *base, uint64_t id, const team *ranks, channel **opened,
                               channel_address *address) {
    shm_engine *owner = (shm_engine *)base;
    channel *self = allocate_channel(owner, id, ranks);
    if (!self) return status_fail_errno(ENOMEM, "Cannot open a channel");
    ddp_status status = give_mailbox(self, id);
    if (status != DDP_OK) {
        free_channel(self);
        return status;
    }
    *address = self->block ? self->block->offset : ARENA_ROOT_OFFSET;
    *opened = self;
    return DDP_OK;
}

static void leave_channel(channel *self, uint64_t completed, const failure *cause) {
    mailbox *own = self->mailboxes[self->rank];
    if (atomic_load(&own->first_unserved) != 0) return;
    own->cause = cause ? *cause : (failure){.status = DDP_OK};
    atomic_store(&own->first_unserved, completed + 1);
    for (int rank = 0; rank < self->size; rank++) {
        doorbell_ring(bell_of(self, rank));
    }
}

static void close_channel(channel *self) {
    shm_engine *owner = self->engine;
    leave_channel(self, 0, NULL);
    self->team = NULL;
    pthread_mutex_lock(&owner->lock);
    self->next_closed = owner->closed;
    owner->closed = self;
    pthread_mutex_unlock(&owner->lock);
}

static void destroy_engine(engine *base) {
    shm_engine *self = (shm_engine *)base;
    while (self->closed) {
        channel *closed = self->closed;
        self->closed = closed->next_closed;
        /* A slower rank may still be reading the last slot. */
        if (closed->block) arena_block_forget(closed->block);
        closed->block = NULL;
        free_channel(closed);
    }
    while (self->idle_rings) {
        ring *idle = self->idle_rings;
        self->idle_rings = idle->next;
        ring_destroy(idle);
    }
    pthread_mutex_destroy(&self->lock);
    free(self);
}

static const engine_functions functions = {
    .open = open_channel,
    .connect = connect_channel,
    .start = operation_start,
    .advance = operation_advance,
    .inspect = diagnose_blocked,
    .find_late = diagnose_late,
    .abandon = operation_abandon,
    .leave = leave_channel,
    .find_failure = diagnose_any_failure,
    .find_slowest = diagnose_slowest,
    .close = close_channel,
    .destroy = destroy_engine,
};

ddp_status shm_engine_create(arena *own, neighbours *others, const kernel_set *kernels,
                             size_t inline_bytes, bool is_crowded, engine **created) {
    shm_engine *self = malloc(sizeof *self);
    if (!self) return status_fail_errno(ENOMEM, "Cannot create an engine");
    *self = (shm_engine){
        .base = {&functions},
        .arena = own,
        .neighbours = others,
        .kernels = kernels,
        .inline_bytes = inline_bytes,
        .is_crowded = is_crowded,
        .ring_chunk = ring_chunk_for(neighbours_count(others)),
    };
    pthread_mutex_init(&self->lock, NULL);
    *created = &self->base;
    return DDP_OK;
}
