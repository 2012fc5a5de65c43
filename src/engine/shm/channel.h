/* What the files of the shared-memory engine have in common. */
#ifndef DDP_ENGINE_SHM_CHANNEL_H
#define DDP_ENGINE_SHM_CHANNEL_H

#include <pthread.h>
#include <string.h>

#include "engine/shm/mailbox.h"
#include "engine/shm/shm_engine.h"

/* Private buffers pass through a ring of two chunks, which a channel borrows for one operation. */
typedef struct ring {
    struct ring *next;
    arena_block *block;
} ring;

typedef struct shm_engine {
    engine base;
    const job *job;
    arena *arena;
    neighbours *neighbours;
    const kernel_set *kernels;
    size_t inline_bytes; /* the most that travels in a slot */
    size_t ring_chunk;   /* bytes */

    pthread_mutex_t lock;
    ring *idle_rings;
    channel *closed; /* their mailboxes may still be read, until every rank has left them */
} shm_engine;

/* Where one rank's buffers are mapped here. A NULL buffer is private, and uses the ring. */
typedef struct rank_buffers {
    char *in, *out, *ring;
} rank_buffers;

/* Moves data chunk by chunk, with a meeting after each. */
typedef struct algorithm {
    bool writes_to_peers;
    /* Whether other ranks read this rank's input. */
    bool (*is_source)(const channel *self, int rank);
    /* The whole operation, from the payloads in the slots. */
    void (*run_inline)(channel *self);
    /* Copies a chunk of a private input into the ring, a meeting before it is read. */
    void (*stage)(channel *self, size_t chunk);
    void (*run)(channel *self, size_t chunk);
    /* Copies a chunk of a private output from the ring, a meeting after it was written. Optional.
     */
    void (*unstage)(channel *self, size_t chunk);
} algorithm;

extern const algorithm shm_reduce_algorithm; /* allreduce */
extern const algorithm shm_pull_algorithm;   /* broadcast and allgather */

typedef enum { PHASE_UNPUBLISHED, PHASE_SIGNATURE, PHASE_ROUNDS } operation_phase;

struct channel {
    shm_engine *engine;
    int rank, size;
    uint64_t id;
    mailbox **mailboxes; /* by rank */
    arena_block *block;  /* of our own; NULL for the one in the arena's root */
    bool is_connected;
    channel *next_closed;
    uint64_t round; /* the last that this rank published */

    /* The running operation. */
    collective *call;
    uint64_t number;
    const algorithm *algorithm; /* NULL if there is no data */
    size_t element_bytes, bytes;
    operation_phase phase;
    int arrived; /* the ranks below this one are known to be at the meeting */
    size_t chunk_bytes, chunk_count, next_chunk;
    arena_block *shared_in, *shared_out;
    ring *ring;
    traffic *traffic;
    rank_buffers *buffers; /* by rank */

    /* Room for a kernel's arguments, one entry a rank. */
    const void **sources;
    void **targets;
    double *multipliers;
};

/* shm_engine.c */
ddp_status ring_borrow(shm_engine *owner, ring **borrowed);
void ring_return(shm_engine *owner, ring *borrowed);
void ring_destroy(ring *self);

/* operation.c */
void operation_start(channel *self, collective *call, uint64_t number);
engine_step operation_advance(channel *self, traffic *moved, failure *cause);
void operation_abandon(channel *self);

/* diagnose.c: true means that a cause was found. */
bool diagnose_mismatch(const channel *self, failure *cause);
void diagnose_departure(const channel *self, int rank, failure *cause);
bool diagnose_blocked(channel *self, failure *cause);
bool diagnose_any_failure(channel *self, failure *cause);
void diagnose_late(channel *self, bool *by_rank);

static inline slot *slot_of(const channel *self, int rank) {
    return &self->mailboxes[rank]->slots[self->number & 1];
}

static inline char *payload_of(const channel *self, int rank) {
    slot *posted = slot_of(self, rank);
    return self->bytes <= sizeof posted->tiny_payload ? posted->tiny_payload : posted->payload;
}

static inline bool has_published_signature(const channel *self, int rank) {
    return atomic_load(&slot_of(self, rank)->number) == self->number;
}

static inline bool has_arrived(const channel *self, int rank) {
    if (self->phase != PHASE_ROUNDS) return has_published_signature(self, rank);
    return atomic_load(&self->mailboxes[rank]->round) >= self->round;
}

/* The first rank that left without completing the running operation, or -1. */
static inline int find_departed(const channel *self) {
    for (int rank = 0; rank < self->size; rank++) {
        uint64_t unserved = atomic_load(&self->mailboxes[rank]->first_unserved);
        if (unserved != 0 && unserved <= self->number && rank != self->rank) return rank;
    }
    return -1;
}

static inline size_t chunk_length(const channel *self, size_t chunk) {
    return size_min(self->chunk_bytes, self->bytes - chunk * self->chunk_bytes);
}

/* Where a chunk of one of a rank's buffers can be reached: in the buffer, or else in the ring. */
static inline char *chunk_in(const channel *self, int rank, char *buffer, size_t chunk) {
    if (buffer) return buffer + chunk * self->chunk_bytes;
    return self->buffers[rank].ring + (chunk & 1) * self->chunk_bytes;
}

static inline void counted_copy(channel *self, void *target, const void *source, size_t bytes) {
    if (target == source) return;
    memcpy(target, source, bytes);
    self->traffic->bytes_read += bytes;
    self->traffic->bytes_written += bytes;
}

#endif
