/* Packets pass through a tube for each direction of each pair: a ring of bytes in the sender's
 * arena, made for the first packet and announced in the receiver's header. */
#include "link/shm/shm_link.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/status.h"
#include "base/text.h"

/* Positions count all bytes that ever passed. */
typedef struct tube {
    alignas(128) _Atomic uint64_t written;
    alignas(128) _Atomic uint64_t read;
    alignas(128) char bytes[];
} tube;

/* Followed by the head, and by the body from the next cache line on. No record wraps: one with no
 * head says that the next lies at the start. */
typedef struct record {
    uint32_t head_bytes, body_bytes;
} record;

/* A ticket: where exposed memory lies in its owner's file. */
typedef struct extent {
    uint64_t offset, bytes;
} extent;

typedef struct partner {
    int rank;
    arena_block *outgoing;
    uint64_t written, known_read;
    tube *incoming;
    uint64_t read;
    bool is_lost;
    char trouble[200]; /* why it is about to be lost */
} partner;

typedef struct shm_link {
    transport base;
    const job *job;
    arena *arena;
    neighbours *neighbours;
    size_t tube_bytes; /* a power of two */
    bool has_trouble;
    uint32_t announcements; /* that have been seen */
    int sender_count;
    partner **senders; /* those with an incoming tube */
    int partner_count;
    partner partners[]; /* by place on the host */
} shm_link;

static partner *partner_of(shm_link *self, int rank) {
    return &self->partners[neighbours_place(self->neighbours, rank)];
}

static size_t body_offset(size_t head_bytes) {
    return size_round_up(sizeof(record) + head_bytes, CACHE_LINE);
}

static size_t record_bytes(record header) {
    return body_offset(header.head_bytes) + size_round_up(header.body_bytes, CACHE_LINE);
}

/* For the thread's message. on_lost may only come from progress. */
static link_result note_trouble(shm_link *self, partner *peer) {
    if (!peer->trouble[0]) {
        text_append(peer->trouble, sizeof peer->trouble, "cannot be reached: %s", status_message());
    }
    self->has_trouble = true;
    return LINK_FAILED;
}

static link_result note_damage(shm_link *self, partner *peer) {
    status_set_message("its packets are damaged. Look for a stray write on that rank");
    return note_trouble(self, peer);
}

static ddp_status open_tube(shm_link *self, partner *peer) {
    ddp_status status =
        arena_allocate(self->arena, sizeof(tube) + self->tube_bytes, &peer->outgoing);
    if (status != DDP_OK) return status;
    arena_header *theirs = neighbours_header(self->neighbours, peer->rank);
    atomic_store(&theirs->tubes[neighbours_place(self->neighbours, self->job->rank)],
                 peer->outgoing->offset);
    atomic_fetch_add(&theirs->tube_count, 1);
    return DDP_OK;
}

static link_result send_packet(transport *base, int rank, const packet *sent, void *token) {
    (void)token;
    shm_link *self = (shm_link *)base;
    partner *peer = partner_of(self, rank);
    if (peer->is_lost || peer->trouble[0]) return LINK_FAILED;
    if (!peer->outgoing && open_tube(self, peer) != DDP_OK) return note_trouble(self, peer);

    tube *out = (void *)peer->outgoing->data;
    const record header = {(uint32_t)sent->head_bytes, (uint32_t)sent->body_bytes};
    size_t at = peer->written & (self->tube_bytes - 1);
    size_t skipped = at + record_bytes(header) > self->tube_bytes ? self->tube_bytes - at : 0;
    uint64_t end = peer->written + skipped + record_bytes(header);
    if (end - peer->known_read > self->tube_bytes) {
        peer->known_read = atomic_load(&out->read);
        if (end - peer->known_read > self->tube_bytes) return LINK_BUSY;
    }
    if (skipped) {
        memset(out->bytes + at, 0, sizeof(record));
        at = 0;
    }
    memcpy(out->bytes + at, &header, sizeof header);
    memcpy(out->bytes + at + sizeof header, sent->head, sent->head_bytes);
    if (sent->body_bytes) {
        memcpy(out->bytes + at + body_offset(sent->head_bytes), sent->body, sent->body_bytes);
    }
    peer->written = end;
    atomic_store(&out->written, end);
    doorbell_ring(neighbours_bell(self->neighbours, rank));
    return LINK_DONE;
}

static void find_new_tubes(shm_link *self) {
    const arena_header *own = arena_get_header(self->arena);
    uint32_t announcements = atomic_load(&own->tube_count);
    if (announcements == self->announcements) return;
    self->announcements = announcements;
    for (int place = 0; place < self->partner_count; place++) {
        partner *peer = &self->partners[place];
        uint64_t offset = atomic_load(&own->tubes[place]);
        if (offset == 0 || peer->incoming) continue;
        bool is_own = peer->rank == self->job->rank;
        if (offset % alignof(tube) != 0 || (is_own && !peer->outgoing)) {
            note_damage(self, peer);
            continue;
        }
        char *data = is_own ? peer->outgoing->data : NULL;
        if (!data && neighbours_resolve(self->neighbours, peer->rank, offset,
                                        sizeof(tube) + self->tube_bytes, &data) != DDP_OK) {
            note_trouble(self, peer);
            continue;
        }
        peer->incoming = (void *)data;
        self->senders[self->sender_count++] = peer;
    }
}

/* Delivers what is in the tube now. True if there was anything. */
static bool drain(shm_link *self, partner *peer) {
    if (!peer->incoming || peer->is_lost) return false;
    uint64_t written = atomic_load(&peer->incoming->written);
    if (written == peer->read) return false;
    while (peer->read != written) {
        size_t at = peer->read & (self->tube_bytes - 1);
        const char *start = peer->incoming->bytes + at;
        record header;
        memcpy(&header, start, sizeof header);
        size_t bytes = header.head_bytes ? record_bytes(header) : self->tube_bytes - at;
        if (written - peer->read > self->tube_bytes || bytes > written - peer->read ||
            at + bytes > self->tube_bytes || header.head_bytes > LINK_HEAD_BYTES ||
            header.body_bytes > self->base.packet_limit) {
            note_damage(self, peer);
            break;
        }
        if (header.head_bytes) {
            const packet arrived = {start + sizeof header, header.head_bytes,
                                    start + body_offset(header.head_bytes), header.body_bytes};
            self->base.events->on_packet(self->base.user, peer->rank, &arrived);
        }
        peer->read += bytes;
        atomic_store(&peer->incoming->read, peer->read);
    }
    doorbell_ring(neighbours_bell(self->neighbours, peer->rank));
    return true;
}

static void lose(transport *base, int rank, link_loss how, const char *why) {
    partner *peer = partner_of((shm_link *)base, rank);
    if (peer->is_lost) return;
    peer->is_lost = true;
    base->events->on_lost(base->user, rank, how, why);
}

static void cut(transport *base, int rank, const char *why) { lose(base, rank, LOSS_ABRUPT, why); }

static bool progress(transport *base) {
    shm_link *self = (shm_link *)base;
    find_new_tubes(self);
    bool moved = false;
    for (int i = 0; i < self->sender_count; i++) moved |= drain(self, self->senders[i]);
    if (!self->has_trouble) return moved;
    self->has_trouble = false;
    for (int place = 0; place < self->partner_count; place++) {
        const partner *peer = &self->partners[place];
        if (peer->trouble[0]) cut(base, peer->rank, peer->trouble);
    }
    return true;
}

/* Senders ring the doorbell themselves, and so do readers of a full tube. */
static bool arm(transport *base) {
    shm_link *self = (shm_link *)base;
    for (int i = 0; i < self->sender_count; i++) {
        const partner *peer = self->senders[i];
        if (!peer->is_lost && atomic_load(&peer->incoming->written) != peer->read) return false;
    }
    return !self->has_trouble &&
           atomic_load(&arena_get_header(self->arena)->tube_count) == self->announcements;
}

static void probe(transport *base, int rank) {
    shm_link *self = (shm_link *)base;
    if (rank < 0 || partner_of(self, rank)->is_lost) return;
    bool has_exited = neighbours_has_exited(self->neighbours, rank);
    bool has_stopped = atomic_load(&neighbours_header(self->neighbours, rank)->has_stopped);
    if (!has_exited && !has_stopped) return;
    find_new_tubes(self);
    drain(self, partner_of(self, rank));
    if (has_stopped) {
        lose(base, rank, LOSS_ORDERLY, "has left: it destroyed its communicator");
    } else {
        lose(base, rank, LOSS_ABRUPT, "has exited or was killed");
    }
}

static bool expose(transport *base, const void *data, size_t bytes, link_ticket *ticket,
                   void **exposure) {
    arena_block *block = arena_find(((shm_link *)base)->arena, data, bytes);
    if (!block) return false;
    const extent exposed = {arena_block_offset_of(block, data), bytes};
    ticket->length = sizeof exposed;
    memcpy(ticket->bytes, &exposed, sizeof exposed);
    *exposure = block;
    return true;
}

static void conceal(transport *base, void *exposure) {
    (void)base;
    arena_block_release(exposure);
}

static link_result pull(transport *base, int rank, const link_ticket *ticket, size_t offset,
                        void *target, size_t bytes, void *token) {
    (void)token;
    shm_link *self = (shm_link *)base;
    extent exposed = {0};
    if (ticket->length == sizeof exposed) memcpy(&exposed, ticket->bytes, sizeof exposed);
    if (offset > exposed.bytes || bytes > exposed.bytes - offset) {
        return note_damage(self, partner_of(self, rank));
    }
    char *source = NULL;
    if (neighbours_resolve(self->neighbours, rank, exposed.offset, exposed.bytes, &source) !=
        DDP_OK) {
        return note_trouble(self, partner_of(self, rank));
    }
    memcpy(target, source + offset, bytes);
    return LINK_DONE;
}

static void destroy(transport *base) {
    shm_link *self = (shm_link *)base;
    atomic_store(&arena_get_header(self->arena)->has_stopped, true);
    for (int place = 0; place < self->partner_count; place++) {
        /* The peer may not have read the last packets yet. */
        if (self->partners[place].outgoing) arena_block_forget(self->partners[place].outgoing);
    }
    free((void *)self->senders);
    free(self);
}

static const link_functions functions = {.send = send_packet,
                                         .expose = expose,
                                         .conceal = conceal,
                                         .pull = pull,
                                         .progress = progress,
                                         .arm = arm,
                                         .probe = probe,
                                         .cut = cut,
                                         .destroy = destroy};

ddp_status shm_link_create(const job *joined, arena *own, neighbours *others, transport **created) {
    size_t count = (size_t)neighbours_count(others);
    shm_link *self = calloc(1, sizeof *self + count * sizeof *self->partners);
    partner **senders = (partner **)calloc(count, sizeof *senders);
    if (!self || !senders) {
        free((void *)senders);
        free(self);
        return status_fail_errno(ENOMEM, "Cannot create a link");
    }
    size_t tube_bytes = 256 * KIB;
    while (tube_bytes > 16 * KIB && tube_bytes * count > 8 * MIB) tube_bytes /= 2;
    self->base = (transport){.functions = &functions,
                             .packet_limit = size_max(tube_bytes / 8, 4 * KIB),
                             .pull_limit = MIB};
    self->job = joined;
    self->arena = own;
    self->neighbours = others;
    self->tube_bytes = tube_bytes;
    self->senders = senders;
    self->partner_count = (int)count;
    for (int rank = 0; rank < joined->size; rank++) {
        if (neighbours_place(others, rank) >= 0) partner_of(self, rank)->rank = rank;
    }
    *created = &self->base;
    return DDP_OK;
}
