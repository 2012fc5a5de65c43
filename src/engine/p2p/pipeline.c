/* The algorithm for large messages. The data is cut into pieces, and for each piece one rank of
 * each host, its carrier, does all that crosses the network:
 *
 *   collect   the ranks of a host send the piece to their carrier, which reduces it;
 *   forward   the carriers send that along its route to the owner host, which reduces again;
 *   spread    the result goes back the same way, and each carrier gives it to its ranks.
 *
 * Owners and carriers take turns, so every rank and link has an equal share, and each host sends
 * the least that is possible. A value is rounded once for its host, once for its group if there
 * are several, and once for the whole. */
#include "engine/p2p/compression.h"
#include "engine/p2p/route.h"

enum { STAGE_COLLECTING, STAGE_FORWARDING, STAGE_SPREADING, STAGE_COPYING, STAGE_SENDING };

static int own_host(const channel *self) { return self->plan.hosts->host_of[self->team->rank]; }
static int own_host_size(const channel *self) {
    return topology_host_size(self->plan.hosts, own_host(self));
}

static int carrier_of(const channel *self, const piece *part, int host) {
    const topology *hosts = self->plan.hosts;
    if (part->source != EVERY_RANK && hosts->host_of[part->source] == host) return part->source;
    return topology_rank_at(hosts, host, part->rail % topology_host_size(hosts, host));
}

static bool is_carrier(const channel *self, const piece *part) {
    return carrier_of(self, part, own_host(self)) == self->team->rank;
}

static bool is_owner(const channel *self, const piece *part) {
    return carrier_of(self, part, part->owner_host) == self->team->rank;
}

static int parent_of(const channel *self, const piece *part) {
    return carrier_of(self, part, route_parent_of(&self->plan, part, own_host(self)));
}

static int child_count(const channel *self, const piece *part) {
    return is_carrier(self, part) ? route_child_count(&self->plan, part, own_host(self)) : 0;
}

static int child_at(const channel *self, const piece *part, int index) {
    return carrier_of(self, part, route_child_at(&self->plan, part, own_host(self), index));
}

static bool is_relay(const channel *self, const piece *part) {
    int group = route_group_of(&self->plan, own_host(self));
    return carrier_of(self, part, route_relay_of(&self->plan, part, group)) == self->team->rank;
}

/* ---- Cutting the data into pieces ---- */

/* With a root, the other hosts share the work, and the root's sends or receives the data once. */
static void assign_in_turn(const channel *self, piece *part, size_t turn, int root) {
    const topology *hosts = self->plan.hosts;
    bool spares_root = root != EVERY_RANK && hosts->host_count > 2;
    size_t owners = (size_t)hosts->host_count - spares_root;
    if (root != EVERY_RANK && !spares_root) {
        part->owner_host = hosts->host_of[root];
        part->rail = (int)(turn % INT32_MAX);
        return;
    }
    part->owner_host = (int)(turn % owners);
    part->owner_host += spares_root && part->owner_host >= hosts->host_of[root];
    /* With many hosts there may be fewer pieces than owners, so a round is that of the relays. */
    part->rail = (int)(turn / size_divide_up(owners, (size_t)self->plan.groups) % INT32_MAX);
}

static span block_at(const channel *self, int block) {
    const collective *call = self->call;
    return collective_shape_of(call)->deals ? collective_outgoing(call, block)
                                            : collective_incoming(call, block);
}

static piece cut(const channel *self, int block, size_t row) {
    const collective *call = self->call;
    const collective_shape *shape = collective_shape_of(call);
    const topology *hosts = self->plan.hosts;
    int rank = self->team->rank;
    size_t start = row * self->plan.chunk_bytes;
    size_t length = block_at(self, block).bytes;
    if (start >= length) return (piece){0};
    piece part = {.bytes = size_min(self->plan.chunk_bytes, length - start),
                  .source = EVERY_RANK,
                  .target = EVERY_RANK};
    if (shape->deals || shape->collects) {
        *(shape->deals ? &part.target : &part.source) = block;
        part.owner_host = hosts->host_of[block];
        part.rail =
            topology_place_of(hosts, block) + (shape->collects ? (int)(row % LIMIT_HOST_RANKS) : 0);
    } else {
        if (shape->root_sends) part.source = call->signature.root;
        if (shape->root_receives) part.target = call->signature.root;
        assign_in_turn(self, &part, row, shape->root_sends ? part.source : part.target);
    }
    if (part.source == EVERY_RANK || part.source == rank) {
        part.in = (const char *)call->in + collective_outgoing(call, block).offset + start;
    }
    if (part.target == EVERY_RANK || part.target == rank) {
        part.out = (char *)call->out + collective_incoming(call, block).offset + start;
    }
    return part;
}

/* A carrier has a slot for each rank of its host, its own for the host's part. A relay has one
 * more for each child. The last, if the call is compressed, is for what it packs and unpacks.
 */
static size_t scratch_for(const channel *self, const piece *part) {
    if (part->source != EVERY_RANK || !is_carrier(self, part)) return 0;
    int slots = own_host_size(self) + child_count(self, part);
    slots += collective_is_compressed(self->call);
    return (size_t)slots * size_round_up(part->bytes, CACHE_LINE);
}

/* Row by row across the blocks, so that all their owners work at once. */
static bool describe(channel *self, task *next, size_t *scratch_bytes) {
    const collective_shape *shape = collective_shape_of(self->call);
    task_window *window = &self->window;
    int blocks = shape->deals || shape->collects ? self->team->size : 1;
    for (int block = 0; next->index == 0 && block < blocks; block++) {
        window->rows = size_max(
            window->rows, size_divide_up(block_at(self, block).bytes, self->plan.chunk_bytes));
    }
    while (window->row < window->rows && next->piece.bytes == 0) {
        next->piece = cut(self, window->block, window->row);
        if (++window->block < blocks) continue;
        window->block = 0;
        window->row++;
    }
    if (next->piece.bytes == 0) return false;
    *scratch_bytes = scratch_for(self, &next->piece);
    return true;
}

/* ---- Moving and reducing a piece ---- */

static char *slot_of_rank(const task *running, int place) {
    return running->scratch + (size_t)place * size_round_up(running->piece.bytes, CACHE_LINE);
}

static char *slot_of_child(const channel *self, const task *running, int index) {
    return slot_of_rank(running, own_host_size(self) + index);
}

static char *own_slot(const channel *self, const task *running) {
    return slot_of_rank(running, topology_place_of(self->plan.hosts, self->team->rank));
}

typedef enum { PACKED_OUTWARD, PACKED_INWARD } packed_half;

static char *packed_slot(const channel *self, const task *running, packed_half half) {
    return slot_of_child(self, running, child_count(self, &running->piece)) +
           half * (running->piece.bytes / 2);
}

static bool travels_packed(const channel *self, int peer) {
    return collective_is_compressed(self->call) &&
           self->plan.hosts->host_of[peer] != own_host(self);
}

static size_t bytes_for(const channel *self, const task *running, int peer) {
    return travels_packed(self, peer) ? running->piece.bytes / 2 : running->piece.bytes;
}

/* If it travels packed, that has been done, and `data` is not read. */
static void give(channel *self, task *running, int to, tag_stage stage, const char *data) {
    if (travels_packed(self, to)) {
        bool passes_on = stage == TAG_SPREAD && !is_owner(self, &running->piece);
        data = packed_slot(self, running, passes_on ? PACKED_INWARD : PACKED_OUTWARD);
    }
    line_send(self->line, &running->sent, to, tag_of(self, stage, running->index),
              (letter){.data = data, .bytes = bytes_for(self, running, to)});
}

static void expect(channel *self, task *running, batch *follower, int from, tag_stage stage,
                   char *data) {
    tasks_receive(self, follower, from, tag_of(self, stage, running->index), data,
                  bytes_for(self, running, from));
}

/* The rank from which this one gets the result, or -1. */
static int giver_of_result(const channel *self, const piece *part) {
    int rank = self->team->rank;
    int owner = carrier_of(self, part, part->owner_host);
    if (!part->out || rank == part->source) return -1;
    if (rank == owner) return part->source;
    if (part->target == rank) return owner;
    return is_carrier(self, part) ? parent_of(self, part) : carrier_of(self, part, own_host(self));
}

static void expect_parts(channel *self, task *started) {
    const topology *hosts = self->plan.hosts;
    const piece *part = &started->piece;
    for (int place = 0; place < own_host_size(self); place++) {
        int rank = topology_rank_at(hosts, own_host(self), place);
        if (rank == self->team->rank) continue;
        expect(self, started, &started->collected, rank, TAG_COLLECT, slot_of_rank(started, place));
    }
    for (int i = 0, count = child_count(self, part); i < count; i++) {
        expect(self, started, &started->forwarded, child_at(self, part, i), TAG_FORWARD,
               slot_of_child(self, started, i));
    }
}

/* In place too, the result may be awaited at once: it comes only after this rank's part has gone.
 */
static void start(channel *self, task *started) {
    const piece *part = &started->piece;
    int giver = giver_of_result(self, part);
    if (giver >= 0) {
        char *target =
            travels_packed(self, giver) ? packed_slot(self, started, PACKED_INWARD) : part->out;
        expect(self, started, &started->spread, giver, TAG_SPREAD, target);
    }
    started->stage = STAGE_SPREADING;
    if (part->source != EVERY_RANK) return;
    if (is_carrier(self, part)) {
        started->stage = STAGE_COLLECTING;
        expect_parts(self, started);
    } else {
        give(self, started, carrier_of(self, part, own_host(self)), TAG_COLLECT, part->in);
    }
}

/* What the sum of that many parts of an average is divided by. A sum of float16 could overflow
 * where the average does not, and a power of two costs no precision. */
static double divisor_for(const channel *self, int parts) {
    const signature *agreed = &self->call->signature;
    int divisor = 1;
    while (agreed->op == DDP_AVG && agreed->dtype == DDP_FLOAT16 && divisor < parts) divisor *= 2;
    return divisor;
}

static double host_divisor(const channel *self) {
    return divisor_for(self, self->plan.hosts->most);
}

static double group_divisor(const channel *self) {
    int groups = self->plan.groups;
    return groups == 1 ? 1
                       : divisor_for(self, (self->plan.hosts->host_count + groups - 1) / groups);
}

/* A host of one rank has nothing to reduce, and leaves its multiplier to the relay. */
static void reduce_host(channel *self, task *running) {
    const collective *call = self->call;
    int size = own_host_size(self);
    double divisor = host_divisor(self);
    running->partial = running->piece.in;
    if (size == 1 && divisor == 1 && !collective_is_compressed(call)) return;
    for (int place = 0; place < size; place++) {
        int rank = topology_rank_at(self->plan.hosts, own_host(self), place);
        self->reducer.sources[place] =
            rank == self->team->rank ? running->piece.in : slot_of_rank(running, place);
        if (call->fused) self->reducer.multipliers[place] = call->fused->multipliers[rank];
    }
    running->partial = self->reducer.targets[0] = own_slot(self, running);
    reducer_run(&self->reducer, call,
                (reduce_order){.bytes = running->piece.bytes,
                               .source_count = size,
                               .target_count = 1,
                               .op = call->signature.op,
                               .divisor = divisor,
                               .is_weighted = call->fused != NULL});
}

/* Of the sources and multipliers that the caller has set. */
static void reduce_parts(channel *self, task *running, int count, bool is_whole) {
    const collective *call = self->call;
    char *out = running->piece.out;
    running->partial = self->reducer.targets[0] = is_whole && out ? out : own_slot(self, running);
    double rest = self->team->size / host_divisor(self) / group_divisor(self);
    reducer_run(&self->reducer, call,
                (reduce_order){.bytes = running->piece.bytes,
                               .source_count = count,
                               .target_count = 1,
                               .op = call->signature.op,
                               .divisor = is_whole ? rest : group_divisor(self),
                               .is_weighted = call->fused != NULL,
                               .counts_stats = is_whole});
}

static void reduce_hosts(channel *self, task *running) {
    const fused_pass *fused = self->call->fused;
    const topology *hosts = self->plan.hosts;
    int groups = self->plan.groups;
    int own_group = route_group_of(&self->plan, own_host(self));
    host_range members = route_hosts_of(&self->plan, own_group);
    int child = 0;
    for (int i = 0; i < members.count; i++) {
        int host = members.first + i;
        self->reducer.sources[i] =
            host == own_host(self) ? running->partial : slot_of_child(self, running, child++);
        bool is_weighed = !fused || topology_host_size(hosts, host) > 1;
        self->reducer.multipliers[i] =
            is_weighed ? 1 : fused->multipliers[topology_rank_at(hosts, host, 0)];
    }
    reduce_parts(self, running, members.count, groups == 1);
    if (groups == 1 || !is_owner(self, &running->piece)) return;
    for (int group = 0; group < groups; group++) {
        self->reducer.sources[group] =
            group == own_group ? running->partial : slot_of_child(self, running, child++);
        self->reducer.multipliers[group] = 1;
    }
    reduce_parts(self, running, groups, true);
}

static void pack_own_slot(channel *self, task *running) {
    compression_pack(self, &running->piece, own_slot(self, running),
                     packed_slot(self, running, PACKED_OUTWARD));
}

/* The owner too keeps the rounded result, so that all ranks have the same bits. */
static void reduce_packed_hosts(channel *self, task *running) {
    for (int i = 0, count = child_count(self, &running->piece); i < count; i++) {
        compression_add(self, &running->piece, slot_of_child(self, running, i),
                        own_slot(self, running));
    }
    if (!is_owner(self, &running->piece)) return;
    pack_own_slot(self, running);
    compression_unpack(self, &running->piece, packed_slot(self, running, PACKED_OUTWARD),
                       &self->call->fused->stats);
}

static void spread_to_all(channel *self, task *running, const char *result) {
    const topology *hosts = self->plan.hosts;
    const piece *part = &running->piece;
    if (part->source == self->team->rank && !is_owner(self, part)) {
        give(self, running, carrier_of(self, part, part->owner_host), TAG_SPREAD, result);
    }
    /* Each starts with the host after its own, so that they do not all send to one at once. */
    int after = own_host(self) -
                route_hosts_of(&self->plan, route_group_of(&self->plan, own_host(self))).first;
    for (int i = 0, count = child_count(self, part); i < count; i++) {
        int child = child_at(self, part, (after + i) % count);
        if (child != part->source) give(self, running, child, TAG_SPREAD, result);
    }
    for (int place = 0; is_carrier(self, part) && place < own_host_size(self); place++) {
        int rank = topology_rank_at(hosts, own_host(self), place);
        if (rank != self->team->rank) give(self, running, rank, TAG_SPREAD, result);
    }
}

static void spread(channel *self, task *running) {
    const piece *part = &running->piece;
    bool is_source = part->source == self->team->rank;
    if (collective_is_compressed(self->call) && part->out && is_carrier(self, part) &&
        !is_owner(self, part))
        compression_unpack(self, part, packed_slot(self, running, PACKED_INWARD), NULL);
    if (part->target == EVERY_RANK) {
        spread_to_all(self, running, is_source ? part->in : part->out);
    } else if (is_owner(self, part) && !part->out) {
        give(self, running, part->target, TAG_SPREAD, own_slot(self, running));
    }
}

static void forward(channel *self, task *running) {
    if (collective_is_compressed(self->call)) pack_own_slot(self, running);
    give(self, running, parent_of(self, &running->piece), TAG_FORWARD, running->partial);
}

static bool proceed(channel *self, task *running) {
    const piece *part = &running->piece;
    int stage_before = running->stage;
    if (running->stage == STAGE_COLLECTING && batch_has_succeeded(&running->collected)) {
        reduce_host(self, running);
        running->stage = STAGE_FORWARDING;
    }
    if (running->stage == STAGE_FORWARDING && batch_has_succeeded(&running->forwarded)) {
        if (is_relay(self, part))
            (collective_is_compressed(self->call) ? reduce_packed_hosts : reduce_hosts)(self,
                                                                                        running);
        if (!is_owner(self, part)) forward(self, running);
        running->stage = STAGE_SPREADING;
    }
    if (running->stage == STAGE_SPREADING && batch_has_succeeded(&running->spread)) {
        spread(self, running);
        running->stage = STAGE_COPYING;
    }
    if (running->stage == STAGE_COPYING && !self->window.is_ahead) {
        if (part->source == self->team->rank)
            reducer_copy(&self->reducer, part->out, part->in, part->bytes);
        running->stage = STAGE_SENDING;
    }
    return running->stage != stage_before;
}

const task_functions pipeline_tasks = {.describe = describe, .start = start, .proceed = proceed};
