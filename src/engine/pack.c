#include "engine/pack.h"

/* One is enough if all receivers get the same. */
static int block_count(const packer *self) {
    return collective_shape_of(self->call)->deals ? self->size : 1;
}

static size_t header_bytes(const packer *self) {
    return size_round_up((size_t)block_count(self) * sizeof(uint16_t), sizeof(double));
}

static span own_block(const packer *self, int to) {
    return collective_sends(self->call, self->rank) ? collective_outgoing(self->call, to)
                                                    : (span){0};
}

static size_t bytes_to_pack(const packer *self, int to) {
    bool stays = collective_shape_of(self->call)->deals
                     ? to == self->rank
                     : !collective_is_read(self->call, self->rank);
    return stays ? 0 : own_block(self, to).bytes;
}

size_t pack_measure(const packer *self) {
    size_t bytes = header_bytes(self);
    for (int to = 0; to < block_count(self); to++) {
        if (own_block(self, to).bytes > self->block_limit) return 0;
        bytes += bytes_to_pack(self, to);
    }
    return bytes <= self->capacity ? bytes : 0;
}

void pack_write(const packer *self, reducer *copier, char *pack) {
    char *blocks = pack + header_bytes(self);
    size_t end = 0;
    for (int to = 0; to < block_count(self); to++) {
        size_t bytes = bytes_to_pack(self, to);
        if (bytes > 0) {
            reducer_copy(copier, blocks + end,
                         (const char *)self->call->in + own_block(self, to).offset, bytes);
        }
        end += bytes;
        memcpy(pack + (size_t)to * sizeof(uint16_t), &(uint16_t){(uint16_t)end}, sizeof(uint16_t));
    }
}

/* Of block -1, that is the header's. */
static size_t end_of(const packer *self, const char *pack, int block) {
    uint16_t end = 0;
    if (block >= 0) memcpy(&end, pack + (size_t)block * sizeof end, sizeof end);
    return size_min(header_bytes(self) + end, self->capacity);
}

size_t pack_length(const packer *self, const char *pack) {
    return end_of(self, pack, block_count(self) - 1);
}

span pack_find(const packer *self, const char *pack) {
    int block = collective_shape_of(self->call)->deals ? self->rank : 0;
    size_t end = end_of(self, pack, block);
    size_t begin = size_min(end_of(self, pack, block - 1), end);
    return (span){begin, end - begin};
}

bool pack_deliver(const packer *self, reducer *assembler) {
    const collective *call = self->call;
    if (!collective_receives(call, self->rank)) return true;
    for (int from = 0; from < self->size; from++) {
        if (!collective_sends(call, from)) continue;
        const char *base = from == self->rank ? call->in : assembler->sources[from];
        span block = from == self->rank ? own_block(self, from) : pack_find(self, base);
        if (block.bytes != collective_incoming(call, from).bytes) return false;
        assembler->sources[from] = block.bytes > 0 ? base + block.offset : NULL;
    }
    reducer_assemble(assembler, call, self->rank, self->size);
    return true;
}
