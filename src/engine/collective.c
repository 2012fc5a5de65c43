#include "engine/collective.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/dtype.h"
#include "base/hash.h"
#include "base/numbers.h"
#include "base/text.h"

_Static_assert(sizeof(signature) == 24, "a signature has no padding");

const collective_shape collective_shapes[COLLECTIVE_KINDS] = {
    [COLLECTIVE_ALLREDUCE] = {"allreduce", .reduces = true},
    [COLLECTIVE_REDUCE] = {"reduce", .reduces = true, .root_receives = true},
    [COLLECTIVE_REDUCE_SCATTER] = {"reduce_scatter", "reduce_scatterv", .reduces = true,
                                   .deals = true},
    [COLLECTIVE_BROADCAST] = {"broadcast", .root_sends = true},
    [COLLECTIVE_ALLGATHER] = {"allgather", "allgatherv", .collects = true},
    [COLLECTIVE_GATHER] = {"gather", "gatherv", .collects = true, .root_receives = true},
    [COLLECTIVE_SCATTER] = {"scatter", "scatterv", .deals = true, .root_sends = true},
    [COLLECTIVE_ALLTOALL] = {"alltoall", "alltoallv", .deals = true, .collects = true},
    [COLLECTIVE_BARRIER] = {.name = "barrier"},
    [COLLECTIVE_SEND] = {.name = "send"},
    [COLLECTIVE_RECEIVE] = {.name = "recv"},
};

static uint32_t hash_label(const char *label) {
    return hash_fold(hash_text(HASH_START, label)) | 1;
}

void collective_set_label(collective *call, const char *label) {
    if (!label || !*label) return;
    text_copy_printable(call->label, LABEL_SHOWN, label);
    call->signature.label_hash = hash_label(label);
}

void collective_set_purpose(collective *call, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(call->label, sizeof call->label, format, arguments);
    va_end(arguments);
    call->signature.flags |= SIGNATURE_INTERNAL;
    call->signature.label_hash = hash_label(call->label);
}

size_t collective_extent(const span *blocks, int size) {
    size_t end = 0;
    for (int rank = 0; rank < size; rank++) {
        if (blocks[rank].bytes) end = size_max(end, blocks[rank].offset + blocks[rank].bytes);
    }
    return end;
}

size_t collective_longest(const span *blocks, int size) {
    size_t longest = 0;
    for (int rank = 0; rank < size; rank++) longest = size_max(longest, blocks[rank].bytes);
    return longest;
}

static uint64_t hash_delivery(int from, int to, size_t bytes) {
    return hash_word(hash_word(HASH_START, (uint64_t)from << 32 | (uint32_t)to), bytes);
}

uint64_t collective_balance(const collective *call, int rank, int size) {
    uint64_t balance = 0;
    for (int other = 0; other < size; other++) {
        if (collective_sends(call, rank) && collective_receives(call, other))
            balance += hash_delivery(rank, other, collective_outgoing(call, other).bytes);
        if (collective_sends(call, other) && collective_receives(call, rank))
            balance -= hash_delivery(other, rank, collective_incoming(call, other).bytes);
    }
    return balance;
}

static const collective_shape *shape_of_untrusted(const signature *agreed) {
    return &collective_shapes[agreed->kind < COLLECTIVE_KINDS ? agreed->kind : 0];
}

const char *signature_name(const signature *agreed) {
    if (agreed->flags & SIGNATURE_INTERNAL) {
        if (agreed->flags & SIGNATURE_CHECKS) return "check";
        if (agreed->flags & SIGNATURE_DEVICE) return "device";
        return agreed->flags & SIGNATURE_DERIVES ? "split" : "buckets";
    }
    const collective_shape *shape = shape_of_untrusted(agreed);
    const char *name = agreed->flags & SIGNATURE_VARIED ? shape->varied_name : shape->name;
    return name ? name : "collective";
}

void signature_append_call(char *text, size_t capacity, const signature *agreed,
                           const char *label) {
    char shown[LABEL_CAPACITY];
    text_copy_printable(shown, sizeof shown, label);
    if (agreed->kind == COLLECTIVE_REFUSED) {
        text_append(text, capacity, "made a call that was refused (%s)", shown);
        return;
    }
    if (agreed->flags & SIGNATURE_INTERNAL) {
        text_append(text, capacity, "is at the %s", shown);
        return;
    }
    const collective_shape *shape = shape_of_untrusted(agreed);
    text_append(text, capacity, "called %s%s", agreed->flags & SIGNATURE_GROUP ? "a grouped " : "",
                signature_name(agreed));
    const char *dtype = dtype_name(agreed->dtype);
    const char *reduction = reduction_name(agreed->op);
    if (dtype && agreed->flags & SIGNATURE_VARIED && agreed->count == 0) {
        text_append(text, capacity, " of %s values", dtype);
    } else if (dtype) {
        text_append(text, capacity, " of %" PRIu64 " %s values", agreed->count, dtype);
    }
    if (reduction) text_append(text, capacity, " with %s", reduction);
    if (shape->root_sends) text_append(text, capacity, " from root %" PRId32, agreed->root);
    if (shape->root_receives) text_append(text, capacity, " to root %" PRId32, agreed->root);
    if (agreed->flags & SIGNATURE_DEVICE) text_append(text, capacity, " on a GPU");
    if (agreed->label_hash) text_append(text, capacity, ", labelled \"%s\"", shown);
}
