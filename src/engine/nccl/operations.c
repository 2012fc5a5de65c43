#include "engine/nccl/operations.h"

#include "engine/nccl/library.h"

static const nccl_dtype dtypes[] = {[DDP_FLOAT32] = NCCL_FLOAT32, [DDP_FLOAT64] = NCCL_FLOAT64,
                                    [DDP_FLOAT16] = NCCL_FLOAT16, [DDP_BFLOAT16] = NCCL_BFLOAT16,
                                    [DDP_INT8] = NCCL_INT8,       [DDP_UINT8] = NCCL_UINT8,
                                    [DDP_INT32] = NCCL_INT32,     [DDP_INT64] = NCCL_INT64};

static const nccl_op ops[] = {[DDP_SUM] = NCCL_SUM,
                              [DDP_AVG] = NCCL_AVG,
                              [DDP_PROD] = NCCL_PROD,
                              [DDP_MIN] = NCCL_MIN,
                              [DDP_MAX] = NCCL_MAX};

/* NCCL's integer average divides a sum that may have wrapped. */
bool nccl_has_reduction(const signature *agreed) {
    return agreed->op <= DDP_MAX && (agreed->op != DDP_AVG || dtype_is_float(agreed->dtype));
}

static bool is_fine(nccl_result result) { return result == NCCL_OK || result == NCCL_IN_PROGRESS; }

static const void *in_at(const collective *call, span block) {
    return (const char *)call->in + block.offset;
}

static void *out_at(const collective *call, span block) { return (char *)call->out + block.offset; }

/* Gather, scatter and all-to-all. NCCL copies a rank's block for itself, unless it is in place. */
static nccl_result exchange_blocks(const nccl_target *on, const collective *call) {
    nccl_result result = NCCL_OK;
    for (int peer = 0; peer < on->size && is_fine(result); peer++) {
        span sent = {0};
        span received = {0};
        if (collective_sends(call, on->rank) && collective_receives(call, peer))
            sent = collective_outgoing(call, peer);
        if (collective_receives(call, on->rank) && collective_sends(call, peer))
            received = collective_incoming(call, peer);
        if (peer == on->rank && sent.bytes != received.bytes) continue; /* the host reports that */
        if (sent.bytes)
            result =
                nccl.Send(in_at(call, sent), sent.bytes, NCCL_UINT8, peer, on->handle, on->stream);
        if (received.bytes && is_fine(result))
            result = nccl.Recv(out_at(call, received), received.bytes, NCCL_UINT8, peer, on->handle,
                               on->stream);
    }
    return result;
}

static nccl_result broadcast_each(const nccl_target *on, const collective *call) {
    nccl_result result = NCCL_OK;
    for (int root = 0; root < on->size && is_fine(result); root++) {
        span block = collective_incoming(call, root);
        if (block.bytes == 0) continue;
        void *out = out_at(call, block);
        result = nccl.Broadcast(root == on->rank ? call->in : out, out, block.bytes, NCCL_UINT8,
                                root, on->handle, on->stream);
    }
    return result;
}

static nccl_result reduce_each(const nccl_target *on, const collective *call) {
    const signature *agreed = &call->signature;
    nccl_result result = NCCL_OK;
    for (int root = 0; root < on->size && is_fine(result); root++) {
        span block = collective_outgoing(call, root);
        if (block.bytes == 0) continue;
        result = nccl.Reduce(in_at(call, block), root == on->rank ? call->out : NULL,
                             block.bytes / dtype_size(agreed->dtype), dtypes[agreed->dtype],
                             ops[agreed->op], root, on->handle, on->stream);
    }
    return result;
}

static nccl_result issue_varied(const nccl_target *on, const collective *call) {
    if (call->signature.kind == COLLECTIVE_ALLGATHER) return broadcast_each(on, call);
    if (call->signature.kind == COLLECTIVE_REDUCE_SCATTER) return reduce_each(on, call);
    return exchange_blocks(on, call);
}

nccl_result nccl_issue(const nccl_target *target, const collective *call, int peer) {
    const signature *agreed = &call->signature;
    nccl_handle comm = target->handle;
    nccl_stream stream = target->stream;
    if (agreed->kind == COLLECTIVE_BARRIER)
        return nccl.AllReduce(target->scratch, target->scratch, 1, NCCL_UINT8, NCCL_MAX, comm,
                              stream);
    if (collective_is_varied(call)) return issue_varied(target, call);
    if (agreed->count == 0) return NCCL_OK;

    nccl_dtype dtype = dtypes[agreed->dtype];
    bool is_root = target->rank == agreed->root;
    switch (agreed->kind) {
    case COLLECTIVE_ALLREDUCE:
        return nccl.AllReduce(call->in, call->out, agreed->count, dtype, ops[agreed->op], comm,
                              stream);
    case COLLECTIVE_REDUCE:
        return nccl.Reduce(call->in, is_root ? call->out : NULL, agreed->count, dtype,
                           ops[agreed->op], agreed->root, comm, stream);
    case COLLECTIVE_REDUCE_SCATTER:
        return nccl.ReduceScatter(call->in, call->out, agreed->count, dtype, ops[agreed->op], comm,
                                  stream);
    case COLLECTIVE_BROADCAST:
        return nccl.Broadcast(is_root ? call->in : call->out, call->out, call->bytes, NCCL_UINT8,
                              agreed->root, comm, stream);
    case COLLECTIVE_ALLGATHER:
        return nccl.AllGather(call->in, call->out, call->bytes, NCCL_UINT8, comm, stream);
    case COLLECTIVE_SEND:
        return nccl.Send(call->in, call->bytes, NCCL_UINT8, peer, comm, stream);
    case COLLECTIVE_RECEIVE:
        return nccl.Recv(call->out, call->bytes, NCCL_UINT8, peer, comm, stream);
    default:
        return exchange_blocks(target, call);
    }
}
