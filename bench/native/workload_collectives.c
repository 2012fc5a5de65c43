/* A case is COLLECTIVE:BYTES, the bytes being those of one block. In the forms with counts, blocks
 * are half and one and a half times that. */
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "harness.h"

enum { ROOT = 0, PAGE_COUNT = 1024 };

static const struct form {
    const char *name;
    bool block_for_each; /* else every rank is sent the same block */
    bool sums;
    bool only_root_sends, only_root_gets;
} forms[] = {
    [BROADCAST] = {.name = "broadcast", .only_root_sends = true},
    [ALLREDUCE] = {.name = "allreduce", .sums = true},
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

static const struct form *form;
static collective_call request;
static buffer_parts buffer;
static int rank;

static collective kind_named(const char *name, size_t length) {
    for (collective kind = BROADCAST; kind <= ALLTOALLV; kind++) {
        if (strncmp(name, forms[kind].name, length) == 0 && !forms[kind].name[length]) return kind;
    }
    harness_fail("unknown collective");
}

static size_t block_count(size_t count, int from, int to) {
    if (request.kind < ALLGATHERV) return count;
    int larger = form->block_for_each ? to : from;
    return larger ? count + count / 2 : count - count / 2;
}

void workload_create(const char *name, int own_rank) {
    size_t length = strcspn(name, ":");
    size_t count = name[length] ? strtoull(name + length + 1, NULL, 10) / sizeof(float) : 0;
    if (count == 0) harness_fail("bad COLLECTIVE:BYTES");
    rank = own_rank;
    request.kind = kind_named(name, length);
    form = &forms[request.kind];
    for (int peer = 0; peer < RANKS; peer++) {
        request.in_counts[peer] = block_count(count, rank, peer);
        request.out_counts[peer] = block_count(count, peer, rank);
    }
    size_t half = (3 * count / PAGE_COUNT + 1) * PAGE_COUNT;
    contender_allocate(2 * half, &buffer);
    request.out = buffer.parts[0].data;
    request.in = request.kind == BROADCAST ? request.out : request.out + half;
}

/* What rank 0 sends; rank 1 sends twice that. */
static float base_value(int to, size_t index, size_t call) {
    return (float)(int)((index + call + (form->block_for_each ? 7 * to : 0)) & 0xffff);
}

/* The data starts in its sender's cache, if it fits. */
void workload_rewrite(size_t call) {
    if (form->only_root_sends && rank != ROOT) return;
    float *block = request.in;
    for (int to = 0; to < (form->block_for_each ? RANKS : 1); to++) {
        size_t count = request.in_counts[to];
        for (size_t i = 0; i < count; i++) block[i] = (float)(rank + 1) * base_value(to, i, call);
        block += count;
    }
}

void workload_run(void) { contender_collective(&request); }

void workload_check(size_t call) {
    if (form->only_root_gets && rank != ROOT) return;
    const float *block = request.out;
    bool wrong = false;
    for (int from = 0; from < (form->sums || form->only_root_sends ? 1 : RANKS); from++) {
        float factor = form->sums ? 3 : (float)(from + 1);
        size_t count = request.out_counts[from];
        for (size_t i = 0; i < count; i++) wrong |= block[i] != factor * base_value(rank, i, call);
        block += count;
    }
    if (wrong) harness_fail("the result is wrong");
}

void workload_destroy(void) { contender_free(&buffer); }
