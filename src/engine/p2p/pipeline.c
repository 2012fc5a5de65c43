/* The algorithm for large messages. The data is cut into pieces, and for each piece one rank of
 * each host, its carrier, does all that crosses the network:
 *
 *   collect   the ranks of a host send the piece to their carrier, which reduces it;
 *   forward   the carriers send that to the one of the owner host, which reduces again;
 *   spread    the owner sends the result to the carriers, and each gives it to its ranks.
 *
 * Owners and carriers take turns, so every rank and link has an equal share, and each host sends
 * the least that is possible. A value is rounded twice at most, however many hosts there are. */
#include "engine/p2p/compression.h"

enum { STAGE_COLLECTING, STAGE_FORWARDING, STAGE_SPREADING, STAGE_SENDING };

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
    part->rail = (int)(turn / owners % INT32_MAX);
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

/* A carrier has a slot for each rank of its host, its own for the host's part. An owner has one
 * more for each other host. The last, if the call is compressed, is for what it packs and unpacks.
 */
static size_t scratch_for(const channel *self, const piece *part) {
    if (part->source != EVERY_RANK || !is_carrier(self, part)) return 0;
    int slots = own_host_size(self) + (is_owner(self, part) ? self->plan.hosts->host_count - 1 : 0);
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

static char *slot_of_host(const channel *self, const task *running, int host) {
    return slot_of_rank(running, own_host_size(self) + host - (host > own_host(self)));
}

static char *own_slot(const channel *self, const task *running) {
    return slot_of_rank(running, topology_place_of(self->plan.hosts, self->team->rank));
}

typedef enum { PACKED_OUTWARD, PACKED_INWARD } packed_half;

static char *packed_slot(const channel *self, const task *running, packed_half half) {
    int others = is_owner(self, &running->piece) ? self->plan.hosts->host_count - 1 : 0;
    return slot_of_rank(running, own_host_size(self) + others) + half * (running->piece.bytes / 2);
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
    if (travels_packed(self, to)) data = packed_slot(self, running, PACKED_OUTWARD);
    line_send(self->line, &running->sent, to, tag_of(self, stage, running->index),
              (letter){.data = data, .bytes = bytes_for(self, running, to)});
}

static void expect(channel *self, task *running, batch *follower, int from, tag_stage stage,
                   char *data) {
    line_receive(self->line, follower, from, tag_of(self, stage, running->index), data,
                 bytes_for(self, running, from), NULL);
}

/* The rank from which this one gets the result, or -1. */
static int giver_of_result(const channel *self, const piece *part) {
    int rank = self->team->rank;
    int owner = carrier_of(self, part, part->owner_host);
    if (!part->out || rank == part->source) return -1;
    if (rank == owner) return part->source;
    bool comes_straight = part->target == rank || is_carrier(self, part);
    return comes_straight ? owner : carrier_of(self, part, own_host(self));
}

static void expect_parts(channel *self, task *started) {
    const topology *hosts = self->plan.hosts;
    const piece *part = &started->piece;
    for (int place = 0; place < own_host_size(self); place++) {
        int rank = topology_rank_at(hosts, own_host(self), place);
        if (rank == self->team->rank) continue;
        expect(self, started, &started->collected, rank, TAG_COLLECT, slot_of_rank(started, place));
    }
    for (int host = 0; is_owner(self, part) && host < hosts->host_count; host++) {
        if (host == own_host(self)) continue;
        expect(self, started, &started->forwarded, carrier_of(self, part, host), TAG_FORWARD,
               slot_of_host(self, started, host));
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

/* What a host's part of an average is divided by. A sum of float16 could overflow where the average
 * does not, and a power of two costs no precision. */
static double host_divisor(const channel *self) {
    const signature *agreed = &self->call->signature;
    int divisor = 1;
    while (agreed->op == DDP_AVG && agreed->dtype == DDP_FLOAT16 &&
           divisor < self->plan.hosts->most)
        divisor *= 2;
    return divisor;
}

/* A host of one rank has nothing to reduce, and leaves its multiplier to the owner. */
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

static void reduce_hosts(channel *self, task *running) {
    const collective *call = self->call;
    const topology *hosts = self->plan.hosts;
    for (int host = 0; host < hosts->host_count; host++) {
        self->reducer.sources[host] =
            host == own_host(self) ? running->partial : slot_of_host(self, running, host);
        bool is_weighed = !call->fused || topology_host_size(hosts, host) > 1;
        self->reducer.multipliers[host] =
            is_weighed ? 1 : call->fused->multipliers[topology_rank_at(hosts, host, 0)];
    }
    self->reducer.targets[0] = running->piece.out ? running->piece.out : own_slot(self, running);
    reducer_run(&self->reducer, call,
                (reduce_order){.bytes = running->piece.bytes,
                               .source_count = hosts->host_count,
                               .target_count = 1,
                               .op = call->signature.op,
                               .divisor = self->team->size / host_divisor(self),
                               .is_weighted = call->fused != NULL,
                               .counts_stats = true});
}

static void pack_own_slot(channel *self, task *running) {
    compression_pack(self, &running->piece, own_slot(self, running),
                     packed_slot(self, running, PACKED_OUTWARD));
}

/* The owner too keeps the rounded result, so that all ranks have the same bits. */
static void reduce_packed_hosts(channel *self, task *running) {
    for (int host = 0; host < self->plan.hosts->host_count; host++) {
        if (host == own_host(self)) continue;
        compression_add(self, &running->piece, slot_of_host(self, running, host),
                        own_slot(self, running));
    }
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
    for (int i = 1; is_owner(self, part) && i < hosts->host_count; i++) {
        int carrier = carrier_of(self, part, (own_host(self) + i) % hosts->host_count);
        if (carrier != part->source) give(self, running, carrier, TAG_SPREAD, result);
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
    if (is_source) reducer_copy(&self->reducer, part->out, part->in, part->bytes);
}

static bool proceed(channel *self, task *running) {
    const piece *part = &running->piece;
    int stage_before = running->stage;
    if (running->stage == STAGE_COLLECTING && batch_has_succeeded(&running->collected)) {
        reduce_host(self, running);
        running->stage = is_owner(self, part) ? STAGE_FORWARDING : STAGE_SPREADING;
        if (running->stage == STAGE_SPREADING) {
            if (collective_is_compressed(self->call)) pack_own_slot(self, running);
            give(self, running, carrier_of(self, part, part->owner_host), TAG_FORWARD,
                 running->partial);
        }
    }
    if (running->stage == STAGE_FORWARDING && batch_has_succeeded(&running->forwarded)) {
        (collective_is_compressed(self->call) ? reduce_packed_hosts : reduce_hosts)(self, running);
        running->stage = STAGE_SPREADING;
    }
    if (running->stage == STAGE_SPREADING && batch_has_succeeded(&running->spread)) {
        spread(self, running);
        running->stage = STAGE_SENDING;
    }
    return running->stage != stage_before;
}

const task_functions pipeline_tasks = {.describe = describe, .start = start, .proceed = proceed};
