#include "engine/collective.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/dtype.h"
#include "base/hash.h"
#include "base/text.h"

_Static_assert(sizeof(signature) == 24, "a signature has no padding");

static uint64_t hash_label(const char *label) { return hash_text(HASH_START, label) | 1; }

void collective_set_label(collective *call, const char *label) {
    enum { SHOWN = 64 };
    if (!label || !*label) return;
    text_copy_printable(call->label, SHOWN, label);
    call->signature.label_hash = hash_label(label);
}

void collective_set_purpose(collective *call, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(call->label, sizeof call->label, format, arguments);
    va_end(arguments);
    call->signature.is_internal = 1;
    call->signature.label_hash = hash_label(call->label);
}

const char *signature_name(const signature *agreed) {
    if (agreed->is_internal) return "buckets";
    switch (agreed->kind) {
    case COLLECTIVE_ALLREDUCE:
        return "allreduce";
    case COLLECTIVE_BROADCAST:
        return "broadcast";
    case COLLECTIVE_ALLGATHER:
        return "allgather";
    case COLLECTIVE_BARRIER:
        return "barrier";
    default:
        return "collective";
    }
}

void signature_append_call(char *text, size_t capacity, const signature *agreed,
                           const char *label) {
    char shown[LABEL_CAPACITY];
    text_copy_printable(shown, sizeof shown, label);
    if (agreed->kind == COLLECTIVE_REFUSED) {
        text_append(text, capacity, "made a call that was refused (%s)", shown);
        return;
    }
    if (agreed->is_internal) {
        text_append(text, capacity, "is at the %s", shown);
        return;
    }
    text_append(text, capacity, "called %s", signature_name(agreed));
    const char *dtype = dtype_name(agreed->dtype);
    const char *reduction = reduction_name(agreed->op);
    if (dtype) text_append(text, capacity, " of %" PRIu64 " %s values", agreed->count, dtype);
    if (reduction) text_append(text, capacity, " with %s", reduction);
    if (agreed->kind == COLLECTIVE_BROADCAST) {
        text_append(text, capacity, " from root %" PRId32, agreed->root);
    }
    if (agreed->label_hash) text_append(text, capacity, ", labelled \"%s\"", shown);
}
