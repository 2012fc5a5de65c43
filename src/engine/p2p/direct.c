/* Gather, scatter and all-to-all. In each task a rank sends to the rank d ahead of it, and receives
 * from the one d behind, so that no rank is everyone's first. Its own block comes last, and is
 * copied in parts while the others travel. */
#include "engine/p2p/channel.h"

#define COPIED_PER_TURN (128 * KIB)

static int distance_of(const channel *self, const task *each) {
    return ((int)each->index + 1) % self->team->size;
}

static int receiver_in(const channel *self, const task *each) {
    int to = (self->team->rank + distance_of(self, each)) % self->team->size;
    return collective_sends(self->call, self->team->rank) && collective_receives(self->call, to)
               ? to
               : -1;
}

static int sender_in(const channel *self, const task *each) {
    int from = (self->team->rank + self->team->size - distance_of(self, each)) % self->team->size;
    return collective_sends(self->call, from) && collective_receives(self->call, self->team->rank)
               ? from
               : -1;
}

static bool describe(channel *self, task *next, size_t *scratch_bytes) {
    *scratch_bytes = 0;
    return next->index < (uint64_t)self->team->size;
}

/* To another host this much of a block goes at once, while the receiver is asked for the rest. */
static size_t first_part_of(const channel *self, int peer, size_t bytes) {
    const int32_t *host_of = self->team->hosts.host_of;
    return host_of[peer] == host_of[self->team->rank]
               ? bytes
               : size_min(bytes, self->engine->rules.largest_letter);
}

static void take_block(channel *self, task *started, int from, char *out, size_t bytes) {
    size_t first = first_part_of(self, from, bytes);
    tasks_receive(self, &started->spread, from, tag_of(self, TAG_SPREAD, 0), out, first);
    if (first == bytes) return;
    tasks_receive(self, &started->spread, from, tag_of(self, TAG_SPREAD, 1), out + first,
                  bytes - first);
}

/* The offer of the rest goes ahead, so that the answer is back when the first part has gone. */
static void give_block(channel *self, task *started, int to, const char *in, size_t bytes) {
    size_t first = first_part_of(self, to, bytes);
    if (first < bytes) {
        line_send(self->line, &started->sent, to, tag_of(self, TAG_SPREAD, 1),
                  (letter){.data = in + first, .bytes = bytes - first});
    }
    line_send(self->line, &started->sent, to, tag_of(self, TAG_SPREAD, 0),
              (letter){.data = in, .bytes = first});
}

/* The opening shows whether the counts agree, so an empty block needs no message. */
static void start_blocks(channel *self, task *started) {
    const collective *call = self->call;
    int to = receiver_in(self, started);
    int from = sender_in(self, started);
    span given = to < 0 ? (span){0} : collective_outgoing(call, to);
    span taken = from < 0 ? (span){0} : collective_incoming(call, from);
    const char *in = given.bytes ? (const char *)call->in + given.offset : NULL;
    char *out = taken.bytes ? (char *)call->out + taken.offset : NULL;
    if (distance_of(self, started) == 0) {
        size_t bytes = in == out ? 0 : size_min(given.bytes, taken.bytes);
        started->piece = (piece){.bytes = bytes, .in = in, .out = out};
        return;
    }
    if (out) take_block(self, started, from, out, taken.bytes);
    if (in) give_block(self, started, to, in, given.bytes);
}

static bool copy_own_part(channel *self, task *running) {
    piece *rest = &running->piece;
    size_t bytes = size_min(rest->bytes, COPIED_PER_TURN);
    if (bytes == 0 || self->window.is_ahead) return false;
    reducer_copy(&self->reducer, rest->out, rest->in, bytes);
    *rest = (piece){.bytes = rest->bytes - bytes, .in = rest->in + bytes, .out = rest->out + bytes};
    return true;
}

const task_functions direct_tasks = {
    .describe = describe, .start = start_blocks, .proceed = copy_own_part};

/* Once the opening has shown that some counts differ, the sizes travel in place of the blocks. */
static void start_sizes(channel *self, task *started) {
    int to = receiver_in(self, started);
    int from = sender_in(self, started);
    uint64_t tag = tag_of(self, TAG_COLLECT, 0);
    size_t bytes = sizeof *started->sizes;
    if (from >= 0)
        line_receive(self->line, &started->spread, from, tag, &started->sizes[1], bytes, NULL);
    if (to < 0) return;
    started->sizes[0] = collective_outgoing(self->call, to).bytes;
    line_send(self->line, &started->sent, to, tag,
              (letter){.data = started->sizes, .bytes = bytes});
}

static bool find_wrong_size(const channel *self, const task *finished, failure *cause) {
    int from = sender_in(self, finished);
    if (from < 0) return false;
    size_t expected = collective_incoming(self->call, from).bytes;
    if (finished->sizes[1] == expected) return false;
    failure_describe_counts(cause, self->team, self->call, self->number, from, finished->sizes[1],
                            expected);
    return true;
}

const task_functions count_check_tasks = {
    .describe = describe, .start = start_sizes, .find_fault = find_wrong_size};
