/* What the files of the shared-memory engine have in common. */
#ifndef DDP_ENGINE_SHM_CHANNEL_H
#define DDP_ENGINE_SHM_CHANNEL_H

#include <pthread.h>
#include <string.h>

#include "engine/pack.h"
#include "engine/shm/mailbox.h"
#include "engine/shm/shm_engine.h"

/* Private buffers pass through a ring of two chunks, which a channel borrows for one operation. */
typedef struct ring {
    struct ring *next;
    arena_block *block;
} ring;

typedef struct shm_engine {
    engine base;
    arena *arena;
    neighbours *neighbours;
    const kernel_set *kernels;
    size_t inline_bytes; /* as set, or 0 */
    size_t ring_chunk;   /* bytes, for a team of all the ranks of the host */
    bool is_crowded;

    pthread_mutex_t lock;
    ring *idle_rings;
    channel *closed; /* their mailboxes may still be read, until every rank has left them */
} shm_engine;

/* Where one rank's block for this one, and its output, are mapped here. A NULL buffer is private,
 * and uses the ring. */
typedef struct rank_buffers {
    char *in, *out, *ring;
} rank_buffers;

/* Moves data chunk by chunk, with a meeting after each. */
typedef struct algorithm {
    bool writes_to_peers;
    /* How much of a block moves in one round, if any rank uses its ring. */
    size_t (*ring_step)(const channel *self);
    /* Copies a chunk of a private input into the ring, a meeting before it is read. */
    void (*stage)(channel *self, size_t chunk);
    void (*run)(channel *self, size_t chunk);
    /* Copies a chunk of a private output from the ring, a meeting after it was written. Optional.
     */
    void (*unstage)(channel *self, size_t chunk);
} algorithm;

extern const algorithm shm_reduce_algorithm; /* allreduce and reduce */
extern const algorithm shm_pull_algorithm;   /* all others */

typedef enum { PHASE_UNPUBLISHED, PHASE_SIGNATURE, PHASE_ROUNDS } operation_phase;

struct channel {
    shm_engine *engine;
    const team *team;
    int rank, size;
    size_t inline_bytes; /* the largest block that travels in a slot */
    /* The path decides the order in which statistics are summed, which the CPUs must not change. */
    size_t fused_inline_bytes;
    size_t ring_chunk;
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
    size_t in_bytes;            /* of a sender's whole input; if varied, only of this rank's */
    bool is_inline;
    size_t posted_bytes; /* inline or packed */
    operation_phase phase;
    int arrived; /* the ranks below this one are known to be at the meeting */
    size_t chunk_bytes, chunk_count, next_chunk;
    size_t first_chunk_bytes; /* from which the chunks grow to chunk_bytes */
    arena_block *shared_in, *shared_out;
    ring *ring;
    bool stages, unstages; /* its input and its output pass through that */
    rank_buffers *buffers; /* by rank */
    reducer reducer;
};

/* shm_engine.c */
ddp_status ring_borrow(shm_engine *owner, ring **borrowed);
void ring_return(shm_engine *owner, ring *borrowed);
void ring_destroy(ring *self);

/* operation.c */
void operation_start(channel *self, collective *call, uint64_t number);
engine_step operation_advance(channel *self, traffic *moved, failure *cause);
void operation_abandon(channel *self);

/* exposure.c: the buffers of an operation that is not inline. */
ddp_status exposure_offer(channel *self, slot *own);
bool exposure_find_wrong_count(const channel *self, failure *cause);
ddp_status exposure_map(channel *self);
void exposure_release(channel *self);

/* diagnose.c: true means that a cause was found. */
bool diagnose_mismatch(const channel *self, failure *cause);
void diagnose_departure(const channel *self, int rank, failure *cause);
bool diagnose_blocked(channel *self, failure *cause);
bool diagnose_any_failure(channel *self, failure *cause);
void diagnose_late(channel *self, bool *by_rank);
pace diagnose_slowest(channel *self);

/* Where a chunk lies in a block that is long enough. The chunks double after every few. */
static inline span chunk_span(const channel *self, size_t chunk) {
    enum { CHUNKS_OF_A_SIZE = 2 };
    span part = {0, self->first_chunk_bytes};
    for (; chunk >= CHUNKS_OF_A_SIZE && part.bytes < self->chunk_bytes; chunk -= CHUNKS_OF_A_SIZE) {
        part.offset += CHUNKS_OF_A_SIZE * part.bytes;
        part.bytes = size_min(2 * part.bytes, self->chunk_bytes);
    }
    part.offset += chunk * part.bytes;
    return part;
}

static inline slot *slot_of(const channel *self, int rank) {
    return &self->mailboxes[rank]->slots[self->number & 1];
}

static inline char *payload_of(const channel *self, int rank) {
    return slot_payload(slot_of(self, rank), self->in_bytes);
}

static inline packer packer_of(const channel *self) {
    return (packer){self->call, self->rank, self->size, self->inline_bytes, MAILBOX_PAYLOAD_BYTES};
}

static inline char *pack_of(const channel *self, int rank) {
    slot *posted = slot_of(self, rank);
    return slot_payload(posted, posted->packed_bytes);
}

static inline bool has_packed(const channel *self, int rank) {
    return slot_of(self, rank)->packed_bytes > 0;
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

static inline doorbell *bell_of(const channel *self, int rank) {
    return neighbours_bell(self->engine->neighbours, self->team->job_ranks[rank]);
}

#endif
