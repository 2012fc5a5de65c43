/* The handler of all collectives. One leaf is one call, and several are a group or packed. */
#include <stdio.h>
#include <stdlib.h>

#include "packing.h"

/* As Kind in _primitive.py. */
enum { BARRIER, ALLREDUCE, BROADCAST, ALLGATHER, REDUCE_SCATTER, ALLTOALL, PERMUTE };

typedef struct {
    int64_t kind, op, root;
    int64_t to, from; /* of a permutation; -1 for nobody */
} collective;

/* Unlike sends and receives, this takes a place in the order, and the ranks' calls are compared. */
static ddp_status permute(call *self, const collective *asked, const leaf *each, const void *in,
                          void *out) {
    ddp_comm *comm = self->team->comm;
    size_t size = (size_t)lib.ddp_comm_size(comm);
    size_t *sent = calloc(2 * size, sizeof *sent);
    if (!sent) return call_abort(self, call_fail_no_memory(self));
    size_t *received = sent + size;
    if (asked->to >= 0) sent[asked->to] = (size_t)each->count;
    if (asked->from >= 0) received[asked->from] = (size_t)each->count;
    ddp_status status = lib.ddp_alltoallv(comm, in, sent, NULL, out, received, NULL,
                                          (ddp_dtype)each->dtype, &self->options, NULL);
    free(sent);
    return status;
}

static ddp_status call_for_leaf(call *self, const collective *asked, size_t index) {
    ddp_comm *comm = self->team->comm;
    const ddp_call_options *options = &self->options;
    const void *in = call_operand(self, index);
    void *out = call_result(self, index);
    size_t count = (size_t)self->leaves[index].count;
    ddp_dtype dtype = (ddp_dtype)self->leaves[index].dtype;
    ddp_op op = (ddp_op)asked->op;
    switch (asked->kind) {
    case ALLREDUCE:
        return lib.ddp_allreduce(comm, in, out, count, dtype, op, options, NULL);
    case BROADCAST:
        return lib.ddp_broadcast(comm, in, out, count, dtype, (int32_t)asked->root, options, NULL);
    case ALLGATHER:
        return lib.ddp_allgather(comm, in, out, count, dtype, options, NULL);
    case REDUCE_SCATTER:
        return lib.ddp_reduce_scatter(comm, in, out, count, dtype, op, options, NULL);
    case ALLTOALL:
        return lib.ddp_alltoall(comm, in, out, count, dtype, options, NULL);
    case PERMUTE:
        return permute(self, asked, &self->leaves[index], in, out);
    default:
        return call_abort(self, call_fail_malformed(self));
    }
}

static ddp_status call_as_group(call *self, const collective *asked) {
    team *ranks = self->team;
    if (!ranks->group) {
        ddp_status status = lib.ddp_group_create(ranks->comm, &ranks->group);
        if (status != DDP_OK) return call_refuse(self, status);
    }
    self->options.group = ranks->group;
    /* The group keeps a refusal, and its submission reports that to all ranks. */
    for (size_t i = 0; i < self->leaf_count; i++) {
        if (call_for_leaf(self, asked, i) != DDP_OK) break;
    }
    return lib.ddp_group_submit(ranks->group, NULL);
}

static ddp_status run(call *self) {
    const collective *asked = call_struct(self, "collective", XLA_INT64, sizeof *asked);
    if (!asked) return call_refuse(self, call_fail_malformed(self));
    char label[256];
    const xla_text *given = call_text(self, "label");
    if (given) {
        (void)snprintf(label, sizeof label, "%.*s", (int)given->length, given->start);
        self->options.label = label;
    }
    ddp_status status = DDP_OK;
    if (asked->kind == BARRIER) {
        status = lib.ddp_barrier(self->team->comm, &self->options, NULL);
    } else if (self->leaf_count == 1) {
        status = call_for_leaf(self, asked, 0);
    } else if (asked->kind == ALLREDUCE && self->options.device_type == DDP_DEVICE_HOST) {
        status = packing_allreduce(self, (ddp_op)asked->op);
    } else {
        status = call_as_group(self, asked);
    }
    self->options.label = NULL;
    return status;
}

CALL_HANDLERS(ddp_jax_collective_cpu, ddp_jax_collective_cuda, run)
