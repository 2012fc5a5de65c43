/* One rank's end of a channel, in its arena. The owner alone writes it; all ranks read it.
 *
 * An operation is a series of meetings, at each of which every rank publishes a word and waits for
 * all the others'. The first publishes a slot, with the signature; later ones count up `round`.
 * Two slots are enough: a rank starts operation n + 2 only after all have started n + 1. */
#ifndef DDP_ENGINE_SHM_MAILBOX_H
#define DDP_ENGINE_SHM_MAILBOX_H

#include "engine/failure.h"
#include "link/shm/arena_file.h"

/* For a small operation's input or pack, or for a varied one's table of blocks by receiver. */
#define MAILBOX_PAYLOAD_BYTES (LIMIT_HOST_RANKS * sizeof(span))

/* Offsets in the rank's file. 0 for a buffer that is private, or a ring that is not used. */
typedef struct buffer_places {
    uint64_t in, out, ring;
} buffer_places;

typedef struct slot {
    /* One cache line, which is all that the smallest operations move. */
    alignas(128) _Atomic uint64_t number;
    signature signature;
    uint16_t is_withdrawn;
    uint16_t packed_bytes; /* 0 unless the payload is a pack */
    uint32_t balance;      /* with a pack, the rank's collective_balance */
    union {
        buffer_places places;
        char tiny_payload[sizeof(buffer_places)];
    };

    alignas(CACHE_LINE) char payload[MAILBOX_PAYLOAD_BYTES];
    uint64_t longest; /* of the blocks in the table */
    char label[LABEL_CAPACITY];
} slot;

typedef struct mailbox {
    alignas(128) _Atomic uint64_t id;
    _Atomic uint64_t first_unserved; /* once the owner has left: the first number that must fail */
    alignas(128) _Atomic uint64_t round;
    alignas(128) _Atomic double waited; /* as of its last call */
    slot slots[2];
    failure cause; /* of leaving; DDP_OK for none */
} mailbox;

static inline char *slot_payload(slot *self, size_t bytes) {
    return bytes <= sizeof self->tiny_payload ? self->tiny_payload : self->payload;
}

_Static_assert(MAILBOX_PAYLOAD_BYTES <= UINT16_MAX, "a pack may fill the payload");
_Static_assert(offsetof(slot, payload) == CACHE_LINE, "a slot's header fills one cache line");
_Static_assert(sizeof(mailbox) <= ARENA_ROOT_BYTES, "the first mailbox fits the arena's root");

#endif
