/* One collective call, as the layers above hand it to an engine. */
#ifndef DDP_ENGINE_COLLECTIVE_H
#define DDP_ENGINE_COLLECTIVE_H

#include <stdbool.h>
#include <string.h>

#include "base/dtype.h"
#include "kernels/reduce.h"

enum {
    COLLECTIVE_ALLREDUCE = 1,
    COLLECTIVE_REDUCE,
    COLLECTIVE_REDUCE_SCATTER,
    COLLECTIVE_BROADCAST,
    COLLECTIVE_ALLGATHER,
    COLLECTIVE_GATHER,
    COLLECTIVE_SCATTER,
    COLLECTIVE_ALLTOALL,
    COLLECTIVE_BARRIER,
    COLLECTIVE_REFUSED, /* holds the place of a call with bad arguments; the label says why */
    COLLECTIVE_SEND,    /* these two are described alike, but reach no engine */
    COLLECTIVE_RECEIVE,
    COLLECTIVE_KINDS
};

/* In every kind, each sender has one block for each receiver. This says where they lie. */
typedef struct collective_shape {
    const char *name, *varied_name;
    bool root_sends, root_receives; /* and no other rank does */
    bool deals;                     /* `in` has a block for each receiver; else all get the same */
    bool collects;                  /* `out` has a block from each sender */
    bool reduces;                   /* `out` has the reduction of the senders' blocks */
} collective_shape;

extern const collective_shape collective_shapes[COLLECTIVE_KINDS];

enum { LABEL_CAPACITY = 256, LABEL_SHOWN = 64 };

enum {
    SIGNATURE_INTERNAL = 1, /* the library's own call, which its label describes */
    SIGNATURE_DERIVES = 2,  /* such a call, for a new communicator */
    SIGNATURE_VARIED = 4,   /* the blocks have sizes of their own */
    SIGNATURE_GROUP = 8,    /* several calls, packed into one */
    SIGNATURE_CHECKS = 16,  /* the library's own call, which compares the ranks' state */
    SIGNATURE_DEVICE = 32,  /* for a device's memory */
};

/* What all ranks must agree on. It has no padding, and is compared as bytes. */
typedef struct signature {
    uint8_t kind;
    uint8_t dtype;
    uint8_t op;
    uint8_t flags;
    int32_t root;
    uint64_t count;      /* of a block; if varied, of all blocks, or 0 if not all ranks know them */
    uint32_t label_hash; /* 0 without a label */
    uint32_t parts_hash; /* of varied counts that all ranks know, or of a group's calls; else 0 */
} signature;

/* In bytes. */
typedef struct span {
    size_t offset, bytes;
} span;

/* Has a sum of float32 values travel between hosts in 16 bits. */
typedef struct compression {
    ddp_dtype dtype;
    double scale, reciprocal; /* the values travel multiplied by the one */
    /* For error feedback, both or neither: what earlier rounding has lost, and where that goes
     * after this call. They are bfloat16, with an element for each from `origin` on. */
    const char *residual;
    char *next_residual;
    const char *origin; /* at or before the call's input */
} compression;

/* Turns a sum of floats into sum(multipliers[rank] * value). */
typedef struct fused_pass {
    const double *multipliers;      /* by rank; a rank with 0 is not read at all */
    reduce_stats stats;             /* added to; over all ranks it counts each element once */
    const compression *compression; /* NULL on all ranks or on none */
} fused_pass;

typedef struct collective {
    signature signature;
    const void *in;
    void *out;
    size_t bytes; /* of a block; if varied, of a buffer of this rank that holds only one */
    /* If varied, the blocks of a buffer that this rank deals or collects, by rank; else NULL. */
    const span *in_blocks, *out_blocks;
    fused_pass *fused; /* for an allreduce; NULL for a plain operation */
    /* Set by any rank, it is set on all when the operation completes, and no data has moved. */
    bool is_withdrawn;
    double waited; /* seconds for which this rank has waited on the communicator so far */
    char label[LABEL_CAPACITY];
} collective;

/* Sets every field, with no label. */
static inline void collective_init(collective *call, signature agreed, const void *in, void *out) {
    call->signature = agreed;
    call->in = in;
    call->out = out;
    call->bytes = agreed.count * dtype_size(agreed.dtype);
    call->in_blocks = call->out_blocks = NULL;
    call->fused = NULL;
    call->is_withdrawn = false;
    call->waited = 0;
    call->label[0] = '\0';
}

/* Skips the label's unused bytes, which would show in the smallest operations. */
static inline void collective_copy(collective *target, const collective *source) {
    memcpy(target, source, offsetof(collective, label) + 1);
    if (source->label[0]) memcpy(target->label, source->label, strlen(source->label) + 1);
}

void collective_set_label(collective *call, const char *label);

/* Marks the call as the library's own, and describes it. */
void collective_set_purpose(collective *call, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

static inline const collective_shape *collective_shape_of(const collective *call) {
    return &collective_shapes[call->signature.kind];
}

static inline bool collective_is_compressed(const collective *call) {
    return call->fused && call->fused->compression;
}

static inline bool collective_is_message(const collective *call) {
    return call->signature.kind >= COLLECTIVE_SEND;
}

static inline bool collective_is_varied(const collective *call) {
    return call->signature.flags & SIGNATURE_VARIED;
}

/* The same on every rank, unless one has withdrawn. */
static inline bool collective_has_data(const collective *call) {
    return (call->signature.count > 0 || collective_is_varied(call)) && !call->is_withdrawn;
}

static inline bool collective_sends(const collective *call, int rank) {
    return !collective_shape_of(call)->root_sends || rank == call->signature.root;
}

static inline bool collective_receives(const collective *call, int rank) {
    return !collective_shape_of(call)->root_receives || rank == call->signature.root;
}

/* Whether other ranks need any of this rank's input. */
static inline bool collective_is_read(const collective *call, int rank) {
    bool keeps_all = call->signature.kind == COLLECTIVE_GATHER && rank == call->signature.root;
    return collective_sends(call, rank) && !keeps_all;
}

static inline bool collective_uses_in(const collective *call, int rank) {
    return call->signature.kind != COLLECTIVE_RECEIVE && collective_sends(call, rank);
}

static inline bool collective_uses_out(const collective *call, int rank) {
    return call->signature.kind != COLLECTIVE_SEND && collective_receives(call, rank);
}

/* For a rank that sends: its block for rank `to`, in `in`. */
static inline span collective_outgoing(const collective *call, int to) {
    if (call->in_blocks) return call->in_blocks[to];
    return (span){collective_shape_of(call)->deals ? (size_t)to * call->bytes : 0, call->bytes};
}

/* For a rank that receives: where the block from rank `from` goes, in `out`. */
static inline span collective_incoming(const collective *call, int from) {
    if (call->out_blocks) return call->out_blocks[from];
    return (span){collective_shape_of(call)->collects ? (size_t)from * call->bytes : 0,
                  call->bytes};
}

/* Where the last block that is not empty ends, and the size of the largest. */
size_t collective_extent(const span *blocks, int size);
size_t collective_longest(const span *blocks, int size);

/* A hash of each block that the rank sends, less one of each that it expects. Over all ranks these
 * add up to 0 if their counts agree. */
uint64_t collective_balance(const collective *call, int rank, int size);

/* How far a sender's `in` reaches. */
static inline size_t collective_in_bytes(const collective *call, int size) {
    if (call->in_blocks) return collective_extent(call->in_blocks, size);
    return call->bytes * (collective_shape_of(call)->deals ? (size_t)size : 1);
}

/* How far a receiver's `out` reaches. */
static inline size_t collective_out_bytes(const collective *call, int size) {
    if (call->out_blocks) return collective_extent(call->out_blocks, size);
    return call->bytes * (collective_shape_of(call)->collects ? (size_t)size : 1);
}

static inline bool signature_equals(const signature *one, const signature *other) {
    return memcmp(one, other, sizeof *one) == 0;
}

/* Such as "allreduce". */
const char *signature_name(const signature *agreed);

/* Appends such as `called allreduce of 1000 float32 values with sum`. Both may be a peer's. */
void signature_append_call(char *text, size_t capacity, const signature *agreed, const char *label);

#endif
