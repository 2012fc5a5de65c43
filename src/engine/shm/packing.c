/* Small blocks of a varied operation travel in the slot. No rank knows the others' sizes, so each
 * decides for itself, and the operation takes one meeting only if all have packed.
 *
 * A pack is a header, and then the blocks for the other ranks, without gaps. */
#include "engine/shm/channel.h"

typedef struct pack {
    uint32_t balance; /* as collective_balance gives it */
    uint16_t ends[];  /* of each receiver's block; just one if all get the same */
} pack;

_Static_assert(MAILBOX_PAYLOAD_BYTES <= UINT16_MAX, "every end fits");

static int block_count(const channel *self) {
    return collective_shape_of(self->call)->deals ? self->size : 1;
}

static size_t header_bytes(const channel *self) {
    return size_round_up(sizeof(pack) + (size_t)block_count(self) * sizeof(uint16_t),
                         sizeof(double));
}

static pack *pack_of(const channel *self, int rank) {
    slot *posted = slot_of(self, rank);
    return (pack *)slot_payload(posted, posted->packed_bytes);
}

static span own_block(const channel *self, int to) {
    return collective_sends(self->call, self->rank) ? collective_outgoing(self->call, to)
                                                    : (span){0};
}

static size_t bytes_to_pack(const channel *self, int to) {
    bool stays =
        collective_shape_of(self->call)->deals ? to == self->rank : !is_read(self, self->rank);
    return stays ? 0 : own_block(self, to).bytes;
}

bool packing_offer(channel *self, slot *own) {
    int blocks = block_count(self);
    size_t header = header_bytes(self);
    size_t bytes = header;
    for (int to = 0; to < blocks; to++) {
        if (own_block(self, to).bytes > self->inline_bytes) return false;
        bytes += bytes_to_pack(self, to);
    }
    if (bytes > MAILBOX_PAYLOAD_BYTES) return false;

    /* Known before the first write, at which the waiting ranks lose their copy of the line. */
    uint32_t balance = (uint32_t)collective_balance(self->call, self->rank, self->size);
    pack *packed = (pack *)slot_payload(own, bytes);
    size_t end = 0;
    for (int to = 0; to < blocks; to++) {
        size_t length = bytes_to_pack(self, to);
        if (length > 0) {
            reducer_copy(&self->reducer, (char *)packed + header + end,
                         (const char *)self->call->in + own_block(self, to).offset, length);
        }
        end += length;
        packed->ends[to] = (uint16_t)end;
    }
    packed->balance = balance;
    self->posted_bytes = bytes;
    return true;
}

size_t packing_find(const channel *self, int from, const char **data) {
    const pack *packed = pack_of(self, from);
    int index = block_count(self) > 1 ? self->rank : 0;
    size_t header = header_bytes(self);
    /* Nothing in a peer's header can make this rank read beyond the slot. */
    size_t end = size_min(packed->ends[index], MAILBOX_PAYLOAD_BYTES - header);
    size_t begin = index > 0 ? size_min(packed->ends[index - 1], end) : 0;
    *data = (const char *)packed + header + begin;
    return end - begin;
}

bool packing_suffices(const channel *self) {
    uint32_t balance = 0;
    for (int rank = 0; rank < self->size; rank++) {
        if (!has_packed(self, rank)) return false;
        balance += pack_of(self, rank)->balance;
    }
    return balance == 0;
}

void packing_deliver(channel *self) {
    const collective *call = self->call;
    if (!collective_receives(call, self->rank)) return;
    for (int from = 0; from < self->size; from++) {
        const char *data = NULL;
        span own = own_block(self, from);
        if (from != self->rank) {
            packing_find(self, from, &data);
        } else if (own.bytes > 0) {
            data = (const char *)call->in + own.offset;
        }
        self->reducer.sources[from] = data;
    }
    reducer_assemble(&self->reducer, call, self->rank, self->size);
}
