/* Runs the steps of the opening, which is also the algorithm for small messages.
 *
 * A gather keeps the inputs in the scratch, in the order of the hosts. A combine receives into the
 * first half of the scratch, and keeps its sum in the output or else in the second half. */
#include "engine/p2p/channel.h"

_Static_assert(sizeof(testimony) <= POST_NOTE_BYTES, "a testimony fits a note");

static size_t input_bytes(const channel *self) {
    return collective_in_bytes(self->call, self->team->size);
}

/* Where the input of the rank at a position starts, in a gather. */
static size_t gathered_offset(const channel *self, int position) {
    const collective *call = self->call;
    if (!collective_shape_of(call)->root_sends) return (size_t)position * input_bytes(self);
    return position > self->team->hosts.position[call->signature.root] ? input_bytes(self) : 0;
}

/* The part of a rank's input that travels, in a gather between a pair. */
static span wanted_by_other(const channel *self, int rank) {
    const collective *call = self->call;
    bool is_wanted = collective_sends(call, rank) && collective_receives(call, 1 - rank);
    return is_wanted ? collective_outgoing(call, 1 - rank) : (span){0};
}

/* The place in the scratch of the data that goes with a range of ranks. */
static span payload_of(const channel *self, rank_range ranks) {
    if (self->plan.method == METHOD_COMBINE) return (span){0, input_bytes(self)};
    if (self->plan.method != METHOD_GATHER) return (span){0};
    size_t offset = gathered_offset(self, ranks.begin);
    if (!plan_is_for_pair(self->team))
        return (span){offset, gathered_offset(self, ranks.end) - offset};
    span part = wanted_by_other(self, ranks.begin);
    return (span){offset + part.offset, part.bytes};
}

static span own_payload(const channel *self) {
    int position = self->team->hosts.position[self->team->rank];
    return payload_of(self, (rank_range){position, position + 1});
}

static char *place_of_sum(const channel *self) {
    const collective *call = self->call;
    bool keeps_all =
        !collective_shape_of(call)->deals && collective_receives(call, self->team->rank);
    return keeps_all ? call->out
                     : self->bench->scratch + size_round_up(input_bytes(self), CACHE_LINE);
}

/* Multiplies one source of a fused pass. */
static void weigh(channel *self, const void *source, void *target, double multiplier,
                  bool counts_stats) {
    self->reducer.sources[0] = source;
    self->reducer.targets[0] = target;
    self->reducer.multipliers[0] = multiplier;
    reducer_run(&self->reducer, self->call,
                (reduce_order){.bytes = self->call->bytes,
                               .source_count = 1,
                               .target_count = 1,
                               .op = DDP_SUM,
                               .is_weighted = true,
                               .counts_stats = counts_stats});
}

ddp_status opening_start(channel *self) {
    const collective *call = self->call;
    const team *ranks = self->team;
    opening *state = &self->opening;
    state->next = 0;
    state->is_posted = state->has_placed_own = false;
    state->traffic = (batch){0};
    state->held = call->in;
    testimony_init(&state->own, call, ranks);

    if (self->plan.pack_bytes) return packs_start(self);
    ddp_status status = DDP_OK;
    if (self->plan.method == METHOD_GATHER) {
        status = workbench_borrow(self, gathered_offset(self, ranks->size));
    } else if (self->plan.method == METHOD_COMBINE) {
        status = workbench_borrow(self, 2 * size_round_up(input_bytes(self), CACHE_LINE));
        if (status == DDP_OK && call->fused) {
            state->held = place_of_sum(self);
            weigh(self, call->in, place_of_sum(self), call->fused->multipliers[ranks->rank], false);
        }
    }
    return status;
}

/* An operation without a payload has no scratch. */
static char *scratch_at(const channel *self, span place) {
    return self->bench && place.bytes ? self->bench->scratch + place.offset : NULL;
}

/* In a gather, this rank's input joins the others only once it has to travel with them. */
static const char *gathered(channel *self, rank_range ranks) {
    if (plan_is_for_pair(self->team))
        return (const char *)self->call->in + wanted_by_other(self, self->team->rank).offset;
    if (!self->opening.has_placed_own) {
        if (ranks.end - ranks.begin == 1) return self->call->in;
        span own = own_payload(self);
        reducer_copy(&self->reducer, scratch_at(self, own), self->call->in, own.bytes);
        self->opening.has_placed_own = true;
    }
    return scratch_at(self, payload_of(self, ranks));
}

static void expect(channel *self, const exchange *step) {
    opening *state = &self->opening;
    span place = payload_of(self, step->taken);
    char *room = scratch_at(self, place);
    if (self->plan.pack_bytes && !state->own.lacks_pack)
        room = packs_inbox(self, step->taken, &place.bytes);
    state->receipt = (receipt){.note = &state->theirs, .note_capacity = sizeof state->theirs};
    line_receive(self->line, &state->traffic, step->peer, tag_of(self, TAG_OPENING, 0), room,
                 place.bytes, &state->receipt);
}

/* Once a rank knows that the data cannot be used, only its testimony travels. */
static void give(channel *self, const exchange *step) {
    opening *state = &self->opening;
    letter sent = {.note = &state->own, .note_bytes = testimony_bytes(&state->own)};
    if (testimony_is_sound(&state->own))
        sent.bytes =
            self->plan.pack_bytes ? state->packs_bytes : payload_of(self, step->given).bytes;
    if (sent.bytes && self->plan.pack_bytes) {
        sent.data = state->packs;
    } else if (sent.bytes) {
        sent.data = self->plan.method == METHOD_COMBINE ? state->held : gathered(self, step->given);
    }
    line_send(self->line, &state->traffic, step->peer, tag_of(self, TAG_OPENING, 0), sent);
}

/* Both ranks of an exchange put the lower ranks first, and so get the same bits. */
static void combine(channel *self, const exchange *step) {
    opening *state = &self->opening;
    const char *theirs = self->bench->scratch;
    if (step->takes_result) {
        state->held = theirs; /* nothing more is received, so it may stay there */
        return;
    }
    bool is_first = step->taken.begin > self->team->hosts.position[self->team->rank];
    ddp_op op = self->call->signature.op;
    self->reducer.sources[!is_first] = state->held;
    self->reducer.sources[is_first] = theirs;
    state->held = self->reducer.targets[0] = place_of_sum(self);
    reducer_run(&self->reducer, self->call,
                (reduce_order){.bytes = input_bytes(self),
                               .source_count = 2,
                               .target_count = 1,
                               .op = op == DDP_AVG ? DDP_SUM : op});
}

/* False if the message is malformed. */
static bool take(channel *self, const exchange *step) {
    opening *state = &self->opening;
    if (!testimony_check(&state->theirs, state->receipt.note_bytes, self->team)) return false;
    if (step->takes_result) {
        memcpy(&state->own, &state->theirs, state->receipt.note_bytes);
    } else {
        testimony_merge(&state->own, &state->theirs);
    }
    if (!testimony_is_sound(&state->own)) return true;
    if (!signature_equals(&state->own.usual.signature, &self->call->signature)) return false;
    if (self->plan.pack_bytes) return packs_take(self, step, state->receipt.bytes);
    if (state->receipt.bytes != payload_of(self, step->taken).bytes) return false;
    if (self->plan.method == METHOD_COMBINE) combine(self, step);
    return true;
}

engine_step opening_advance(channel *self, failure *cause) {
    opening *state = &self->opening;
    unsigned moves = atomic_load_explicit(&state->traffic.moves, memory_order_relaxed);
    engine_step result = moves == state->moves ? STEP_BLOCKED : STEP_MOVED;
    state->moves = moves;
    while (state->next < state->count) {
        const exchange *step = &state->steps[state->next];
        if (!state->is_posted) {
            if (step->gives) give(self, step);
            if (step->takes) expect(self, step);
            state->is_posted = true;
            result = STEP_MOVED;
        }
        /* Steps that only give need not wait for each other. */
        bool may_go_on = !step->takes && state->next + 1 < state->count;
        bool is_through = atomic_load(&state->traffic.pending) == 0;
        int failed_for = atomic_load(&state->traffic.failed_for);
        if (failed_for) return p2p_fail_for(self, failed_for - 1, cause);
        if (!is_through && !may_go_on) return result;
        if (step->takes && !take(self, step)) return p2p_fail_for(self, step->peer, cause);
        state->is_posted = false;
        state->next++;
        result = STEP_MOVED;
    }
    return STEP_DONE;
}

static void deliver_sum(channel *self) {
    const collective *call = self->call;
    int rank = self->team->rank;
    const char *sum = self->opening.held + collective_outgoing(call, rank).offset;
    if (call->fused) {
        weigh(self, sum, call->out, 1, rank == 0);
    } else if (call->signature.op == DDP_AVG || self->team->size == 1) {
        self->reducer.sources[0] = sum;
        self->reducer.targets[0] = call->out;
        reducer_run(&self->reducer, call,
                    (reduce_order){.bytes = call->bytes,
                                   .source_count = 1,
                                   .target_count = 1,
                                   .op = call->signature.op,
                                   .divisor = self->team->size});
    } else {
        reducer_copy(&self->reducer, call->out, sum, call->bytes);
    }
}

void opening_deliver(channel *self) {
    const team *ranks = self->team;
    if (!collective_receives(self->call, ranks->rank)) return;
    if (self->plan.method == METHOD_COMBINE) {
        deliver_sum(self);
        return;
    }
    size_t offset = collective_outgoing(self->call, ranks->rank).offset;
    for (int rank = 0; rank < ranks->size; rank++) {
        if (!collective_sends(self->call, rank)) continue;
        const char *input =
            self->bench->scratch + gathered_offset(self, ranks->hosts.position[rank]);
        if (rank == ranks->rank) input = self->call->in;
        self->reducer.sources[rank] = input + offset;
    }
    reducer_assemble(&self->reducer, self->call, ranks->rank, ranks->size);
}
