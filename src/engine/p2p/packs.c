/* The packs of a varied call, on their way through the opening.
 *
 * What a rank knows is the packs of a range of ranks, which lie without gaps in the order of the
 * hosts. It starts where there is room for those before it. The second half of the scratch takes
 * what arrives. */
#include "engine/p2p/channel.h"
#include "engine/pack.h"

static packer packer_of(const channel *self) {
    size_t room = self->plan.pack_bytes;
    return (packer){self->call, self->team->rank, self->team->size, room, room};
}

static size_t room_for(const channel *self, rank_range ranks) {
    return (size_t)(ranks.end - ranks.begin) * self->plan.pack_bytes;
}

static char *second_half(const channel *self) {
    return self->bench->scratch + room_for(self, (rank_range){0, self->team->size});
}

/* So that the next pack's values are aligned. */
static size_t padded(size_t bytes) { return size_round_up(bytes, sizeof(double)); }

static size_t length_at(const channel *self, int position, const char *pack) {
    const packer packing = packer_of(self);
    bool has_pack = collective_sends(self->call, self->team->hosts.by_host[position]);
    return has_pack ? padded(pack_length(&packing, pack)) : 0;
}

ddp_status packs_start(channel *self) {
    const team *ranks = self->team;
    opening *state = &self->opening;
    const packer packing = packer_of(self);
    size_t bytes = pack_measure(&packing);
    state->own.lacks_pack = bytes == 0;
    if (state->own.lacks_pack) return DDP_OK;
    ddp_status status = workbench_borrow(self, 2 * room_for(self, (rank_range){0, ranks->size}));
    if (status != DDP_OK) return status;
    int position = ranks->hosts.position[ranks->rank];
    state->packs = self->bench->scratch + room_for(self, (rank_range){0, position});
    pack_write(&packing, &self->reducer, state->packs);
    state->packs_bytes = length_at(self, position, state->packs);
    return DDP_OK;
}

char *packs_inbox(const channel *self, rank_range ranks, size_t *room) {
    *room = room_for(self, ranks);
    return second_half(self);
}

bool packs_take(channel *self, const exchange *step, size_t bytes) {
    opening *state = &self->opening;
    char *taken = second_half(self);
    size_t end = 0;
    for (int position = step->taken.begin; position < step->taken.end; position++)
        end += length_at(self, position, taken + end);
    if (end != bytes) return false;
    if (step->takes_result) {
        state->packs = taken;
        state->packs_bytes = 0;
    } else if (step->taken.begin < self->team->hosts.position[self->team->rank]) {
        state->packs -= bytes;
        memcpy(state->packs, taken, bytes);
    } else {
        memcpy(state->packs + state->packs_bytes, taken, bytes);
    }
    state->packs_bytes += bytes;
    return true;
}

bool packs_deliver(channel *self) {
    const char *next = self->opening.packs;
    for (int position = 0; position < self->team->size; position++) {
        self->reducer.sources[self->team->hosts.by_host[position]] = next;
        next += length_at(self, position, next);
    }
    const packer packing = packer_of(self);
    return pack_deliver(&packing, &self->reducer);
}
