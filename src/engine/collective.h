/* One collective call, as the layers above hand it to an engine. */
#ifndef DDP_ENGINE_COLLECTIVE_H
#define DDP_ENGINE_COLLECTIVE_H

#include <stdbool.h>

#include "kernels/reduce.h"

enum {
    COLLECTIVE_ALLREDUCE = 1,
    COLLECTIVE_BROADCAST,
    COLLECTIVE_ALLGATHER,
    COLLECTIVE_BARRIER,
    COLLECTIVE_REFUSED, /* holds the place of a call with bad arguments; the label says why */
};

enum { LABEL_CAPACITY = 256 };

/* What all ranks must agree on. It has no padding, and is compared as bytes. */
typedef struct signature {
    uint8_t kind;
    uint8_t dtype;
    uint8_t op;
    uint8_t is_internal; /* the library's own call, which its label describes */
    int32_t root;
    uint64_t count;
    uint64_t label_hash; /* 0 without a label */
} signature;

/* Turns a sum of floats into sum(multipliers[rank] * value). */
typedef struct fused_pass {
    const double *multipliers; /* by rank; a rank with 0 is not read at all */
    reduce_stats stats;        /* added to; over all ranks it counts each element once */
} fused_pass;

typedef struct collective {
    signature signature;
    const void *in;
    void *out;
    fused_pass *fused; /* NULL for a plain operation */
    /* Set by any rank, it is set on all when the operation completes, and no data has moved. */
    bool is_withdrawn;
    char label[LABEL_CAPACITY];
} collective;

/* Sets every field, with no label. */
static inline void collective_init(collective *call, signature agreed, const void *in, void *out) {
    call->signature = agreed;
    call->in = in;
    call->out = out;
    call->fused = NULL;
    call->is_withdrawn = false;
    call->label[0] = '\0';
}

void collective_set_label(collective *call, const char *label);

/* Marks the call as the library's own, and describes it. */
void collective_set_purpose(collective *call, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Such as "allreduce". */
const char *signature_name(const signature *agreed);

/* Appends such as `called allreduce of 1000 float32 values with sum`. Both may be a peer's. */
void signature_append_call(char *text, size_t capacity, const signature *agreed, const char *label);

#endif
