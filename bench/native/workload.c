#include "workload.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "team.h"

/* A block is made of pieces of PERIOD values, each from another place in its rank's pattern, so
 * that writing and checking run at the speed of memory. */
enum { PERIOD = 509, PAGE = 4096, SUM = MOST_RANKS };

static const struct form {
    const char *name;
    bool block_for_each; /* else every rank is sent the same block */
    bool sums;
    bool only_root_sends, only_root_gets;
} forms[] = {
    [BARRIER] = {.name = "barrier"},
    [ALLREDUCE] = {.name = "allreduce", .sums = true},
    [BROADCAST] = {.name = "broadcast", .only_root_sends = true},
    [REDUCE] = {.name = "reduce", .sums = true, .only_root_gets = true},
    [ALLGATHER] = {.name = "allgather"},
    [REDUCE_SCATTER] = {.name = "reduce_scatter", .block_for_each = true, .sums = true},
    [GATHER] = {.name = "gather", .only_root_gets = true},
    [SCATTER] = {.name = "scatter", .block_for_each = true, .only_root_sends = true},
    [ALLTOALL] = {.name = "alltoall", .block_for_each = true},
    [ALLGATHERV] = {.name = "allgatherv"},
    [REDUCE_SCATTERV] = {.name = "reduce_scatterv", .block_for_each = true, .sums = true},
    [GATHERV] = {.name = "gatherv", .only_root_gets = true},
    [SCATTERV] = {.name = "scatterv", .block_for_each = true, .only_root_sends = true},
    [ALLTOALLV] = {.name = "alltoallv", .block_for_each = true},
};

static char patterns[SUM + 1][sizeof(float) * 2 * PERIOD];

static void set_pattern(int which, size_t at, float value, size_t width) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    uint16_t upper = (uint16_t)(bits >> 16);
    const void *element = width == sizeof upper ? (const void *)&upper : &bits;
    memcpy(patterns[which] + at * width, element, width);
    memcpy(patterns[which] + (at + PERIOD) * width, element, width);
}

/* Whole numbers, so small that the sums of eight are exact in any order. */
static void make_patterns(const collective_call *call) {
    uint64_t state = 1, choices = call->is_bfloat16 ? 32 : 1 << 21;
    for (size_t at = 0; at < PERIOD; at++) {
        float sum = 0;
        for (int rank = 0; rank < team.ranks; rank++) {
            state = state * 6364136223846793005U + 1442695040888963407U;
            float value = (float)(1 + (state >> 33) % choices);
            set_pattern(rank, at, value, call->width);
            sum += value;
        }
        set_pattern(SUM, at, sum, call->width);
    }
}

static collective kind_named(const char *name) {
    for (collective kind = BARRIER; kind <= ALLTOALLV; kind++) {
        if (strcmp(name, forms[kind].name) == 0) return kind;
    }
    team_fail("unknown collective");
}

static size_t block_count(collective kind, size_t count, int from, int to) {
    if (kind < ALLGATHERV) return count;
    int owner = forms[kind].block_for_each ? to : from;
    return owner % 2 ? count + count / 2 : count - count / 2;
}

static int blocks_sent(collective kind) {
    if (kind == BARRIER || (forms[kind].only_root_sends && team.rank != ROOT)) return 0;
    return forms[kind].block_for_each ? team.ranks : 1;
}

static int blocks_got(collective kind) {
    if (kind == BARRIER || (forms[kind].only_root_gets && team.rank != ROOT)) return 0;
    return forms[kind].sums || forms[kind].only_root_sends ? 1 : team.ranks;
}

void workload_describe(collective_call *call, const char *name, const char *dtype, size_t bytes) {
    collective kind = kind_named(name);
    bool is_bfloat16 = strcmp(dtype, "bfloat16") == 0;
    *call = (collective_call){.kind = kind,
                              .name = forms[kind].name,
                              .sums = forms[kind].sums,
                              .is_bfloat16 = is_bfloat16,
                              .width = is_bfloat16 ? 2 : 4};
    size_t count = bytes / call->width / (kind <= REDUCE ? 1 : team.ranks);
    if (count == 0) count = 1;
    for (int peer = 0; peer < team.ranks; peer++) {
        call->in_counts[peer] = block_count(kind, count, team.rank, peer);
        call->out_counts[peer] = block_count(kind, count, peer, team.rank);
        if (peer < blocks_sent(kind)) call->in_bytes += call->in_counts[peer] * call->width;
        if (peer < blocks_got(kind)) call->out_bytes += call->out_counts[peer] * call->width;
    }
    if (kind <= REDUCE) {
        call->in_bytes = 0;
        call->out_bytes = count * call->width;
    }
    make_patterns(call);
}

static size_t whole_pages(size_t bytes) { return (bytes / PAGE + 1) * PAGE; }

size_t call_bytes(const collective_call *call) {
    return whole_pages(call->out_bytes) + whole_pages(call->in_bytes);
}

void call_place(collective_call *call, void *memory) {
    call->out = memory;
    call->in = call->kind <= REDUCE ? call->out : call->out + whole_pages(call->out_bytes);
}

void call_allocate_private(collective_call *call) {
    void *memory = NULL;
    if (posix_memalign(&memory, PAGE, call_bytes(call)) != 0) team_fail("out of memory");
    call_place(call, memory);
}

void call_free_private(collective_call *call) { free(call->out); }

/* Writes a block, or else compares it. */
static bool visit(char *block, size_t count, size_t width, int which, size_t shift, bool writes) {
    for (size_t done = 0; done < count; done += PERIOD, shift++) {
        const char *piece = patterns[which] + shift % PERIOD * width;
        size_t bytes = (count - done < PERIOD ? count - done : PERIOD) * width;
        if (writes) {
            memcpy(block + done * width, piece, bytes);
        } else if (memcmp(block + done * width, piece, bytes) != 0) {
            return false;
        }
    }
    return true;
}

static bool visit_tensors(const collective_call *call, int which, size_t turn, bool writes) {
    bool right = true;
    for (size_t i = 0; i < call->tensor_count; i++) {
        char *data = call->tensors[i].data;
        right &= visit(data, call->tensors[i].count, call->width, which, turn + i, writes);
    }
    return right;
}

static size_t shift_for(const collective_call *call, int to, size_t turn) {
    return turn + (forms[call->kind].block_for_each ? 61 * (size_t)to : 0);
}

/* As a backward pass would: the data starts in its sender's cache, if it fits. */
void workload_write(const collective_call *call, size_t turn) {
    if (call->tensor_count) {
        visit_tensors(call, team.rank, turn, true);
        return;
    }
    char *block = call->in;
    for (int to = 0; to < blocks_sent(call->kind); to++) {
        visit(block, call->in_counts[to], call->width, team.rank, shift_for(call, to, turn), true);
        block += call->in_counts[to] * call->width;
    }
}

bool workload_is_right(const collective_call *call, size_t turn) {
    if (call->tensor_count) return visit_tensors(call, SUM, turn, false);
    char *block = call->out;
    size_t shift = shift_for(call, team.rank, turn);
    for (int from = 0; from < blocks_got(call->kind); from++) {
        size_t count = call->out_counts[from];
        if (!visit(block, count, call->width, call->sums ? SUM : from, shift, false)) return false;
        block += count * call->width;
    }
    return true;
}
