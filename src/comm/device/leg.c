#include "comm/device/leg.h"

#include <errno.h>

#include "comm/context.h"
#include "comm/device/pinned.h"
#include "comm/queue.h"
#include "comm/work.h"
#include "engine/nccl/operations.h"

static bool has_nccl(const attachment *device) {
    return device && device->transport && device->nccl;
}

static bool is_staged(const attachment *device, const submission *asked) {
    if (!has_nccl(device)) return true;
    if (collective_is_message(&asked->call))
        return asked->tag != 0 || asked->peer == device->comm->rank;
    return !nccl_has_reduction(&asked->call.signature);
}

/* One of a call's buffers. Its blocks may lie in separate allocations, with nothing between. */
typedef struct {
    char *data;
    const span *blocks; /* or NULL, for `whole` alone */
    span whole;
    int count;
} buffer;

static span block_of(const buffer *self, int index) {
    return self->blocks ? self->blocks[index] : self->whole;
}

static buffer input_of(const collective *call, const ddp_comm *comm) {
    if (!collective_uses_in(call, comm->rank)) return (buffer){0};
    return (buffer){(char *)call->in,
                    call->in_blocks,
                    {0, collective_in_bytes(call, comm->size)},
                    call->in_blocks ? comm->size : 1};
}

static buffer output_of(const collective *call, const ddp_comm *comm) {
    if (!collective_uses_out(call, comm->rank)) return (buffer){0};
    return (buffer){call->out,
                    call->out_blocks,
                    {0, collective_out_bytes(call, comm->size)},
                    call->out_blocks ? comm->size : 1};
}

static ddp_status check_buffer(const submission *asked, const buffer *used, const char *function,
                               const char *argument) {
    size_t element = dtype_size(asked->call.signature.dtype);
    ddp_status status = DDP_OK;
    for (int i = 0; status == DDP_OK && i < used->count; i++) {
        span block = block_of(used, i);
        if (block.bytes == 0) continue;
        if ((uintptr_t)used->data % element != 0) {
            return status_fail(DDP_ERROR_ARGUMENT,
                               "%s: on a GPU %s must be aligned to its elements of %zu bytes.",
                               function, argument, element);
        }
        status = gpu_check_memory(asked->device, used->data + block.offset, block.bytes, function,
                                  argument);
    }
    return status;
}

ddp_status leg_check(const ddp_comm *comm, const submission *asked, const char *function) {
    const collective *call = &asked->call;
    if (call->signature.kind == COLLECTIVE_RECEIVE && has_nccl(comm->device) &&
        (asked->tag == DDP_ANY_TAG || (asked->tag == 0 && asked->peer == DDP_ANY_RANK))) {
        return status_fail(DDP_ERROR_UNSUPPORTED,
                           "%s: NCCL carries a GPU's messages with tag 0, and cannot receive from "
                           "any rank or with any tag. Name the rank, or give both ends a tag above "
                           "0, which is staged through the host.",
                           function);
    }
    const buffer in = input_of(call, comm);
    const buffer out = output_of(call, comm);
    bool is_same =
        in.data == out.data && !in.blocks && !out.blocks && out.whole.bytes <= in.whole.bytes;
    ddp_status status = gpu_check_stream(asked->device, asked->stream, function);
    if (status == DDP_OK) status = check_buffer(asked, &in, function, "in");
    if (status == DDP_OK && !is_same) status = check_buffer(asked, &out, function, "out");
    return status;
}

/* Lays the blocks end to end, and gives their size. */
static size_t compact(const buffer *from, span *blocks) {
    size_t end = 0;
    for (int i = 0; i < from->count; i++) {
        if (from->blocks) blocks[i] = (span){end, from->blocks[i].bytes};
        end += block_of(from, i).bytes;
    }
    return end;
}

static ddp_status copy_blocks(gpu *device, const buffer *to, const buffer *from,
                              gpu_stream stream) {
    ddp_status status = DDP_OK;
    for (int i = 0; status == DDP_OK && i < from->count; i++) {
        span block = block_of(from, i);
        if (block.bytes == 0) continue;
        status = gpu_copy(device, to->data + block_of(to, i).offset, from->data + block.offset,
                          block.bytes, stream);
    }
    return status;
}

static ddp_status stage(leg *self, const attachment *device) {
    const ddp_comm *comm = device->comm;
    collective *on_host = &self->work[0].submitted.call;
    const buffer in = input_of(&self->asked.call, comm);
    const buffer out = output_of(&self->asked.call, comm);
    span *in_blocks = NULL;
    span *out_blocks = NULL;
    if (in.blocks || out.blocks) {
        in_blocks = self->table =
            context_take_storage(comm->context, 2 * (size_t)comm->size * sizeof(span));
        if (!in_blocks) return status_fail_errno(ENOMEM, "Cannot copy the counts");
        out_blocks = in_blocks + comm->size;
    }
    size_t out_offset = size_round_up(compact(&in, in_blocks), CACHE_LINE);
    ddp_status status =
        pinned_take(device->gpu, out_offset + compact(&out, out_blocks), &self->staging);
    if (status != DDP_OK) return status;
    on_host->in = self->staging;
    on_host->out = (char *)self->staging + out_offset;
    on_host->in_blocks = in.blocks ? in_blocks : NULL;
    on_host->out_blocks = out.blocks ? out_blocks : NULL;
    const buffer staged = input_of(on_host, comm);
    return copy_blocks(device->gpu, &staged, &in, self->asked.stream);
}

static submission *add_second(leg *self, ddp_comm *comm) {
    ddp_work *second = &self->work[self->work_count++];
    work_init(second, comm);
    second->submitted = (submission){.timeout = self->asked.timeout};
    return &second->submitted;
}

/* With it, a sender whose kernel waits learns who is late, or gone. */
static void add_answer(leg *self, ddp_comm *comm) {
    submission *answer = add_second(self, comm);
    bool sends = self->asked.call.signature.kind == COLLECTIVE_SEND;
    answer->peer = self->asked.peer;
    answer->tag = TAG_OF_ANSWERS;
    answer->call.signature = (signature){.kind = sends ? COLLECTIVE_RECEIVE : COLLECTIVE_SEND,
                                         .dtype = DDP_UINT8,
                                         .flags = SIGNATURE_DEVICE};
    collective_set_purpose(&answer->call, "message between GPUs");
}

static size_t expected_from(const collective *call, int rank, int from) {
    bool is_sent = collective_sends(call, from) && collective_receives(call, rank);
    return is_sent ? collective_incoming(call, from).bytes : 0;
}

static void compare_sizes(ddp_work *exchange) {
    const leg *self = LIST_OWNER(exchange - 1, leg, work);
    const collective *call = &self->asked.call;
    ddp_comm *comm = exchange->comm;
    for (int from = 0; from < comm->size; from++) {
        size_t sent = ((const uint64_t *)self->table)[comm->size + from];
        size_t expected = expected_from(call, comm->rank, from);
        if (sent == expected) continue;
        failure cause;
        context_lock(comm->context);
        failure_describe_counts(&cause, &comm->team, call, comm->order.completed, from, sent,
                                expected);
        queue_fail_all_locked(comm, &cause);
        context_unlock(comm->context);
        return;
    }
}

/* For counts that only their two ends know, and that are in no signature. */
static ddp_status add_sizes(leg *self, ddp_comm *comm) {
    const collective *call = &self->asked.call;
    uint64_t *sent = self->table =
        context_take_storage(comm->context, 2 * (size_t)comm->size * sizeof *sent);
    if (!sent) return status_fail_errno(ENOMEM, "Cannot copy the counts");
    for (int to = 0; to < comm->size; to++) {
        bool is_sent = collective_sends(call, comm->rank) && collective_receives(call, to);
        sent[to] = is_sent ? collective_outgoing(call, to).bytes : 0;
    }
    collective *exchange = &add_second(self, comm)->call;
    const signature sizes = {
        .kind = COLLECTIVE_ALLTOALL, .dtype = DDP_INT64, .flags = SIGNATURE_DEVICE, .count = 1};
    collective_init(exchange, sizes, sent, sent + comm->size);
    collective_set_purpose(exchange, "comparison of the counts of %s",
                           signature_name(&call->signature));
    self->work[1].on_success = compare_sizes;
    return DDP_OK;
}

ddp_status leg_prepare(leg *self, attachment *device, const submission *asked) {
    submission_copy(&self->asked, asked);
    self->is_staged = is_staged(device, asked);
    self->staging = NULL;
    self->table = NULL;
    self->work_count = 1;
    work_init(&self->work[0], device->comm);
    submission *on_host = &self->work[0].submitted;
    submission_copy(on_host, asked);
    on_host->storage = NULL;
    on_host->call.signature.flags |= SIGNATURE_DEVICE;
    if (self->is_staged) return stage(self, device);

    on_host->call.is_withdrawn = true;
    on_host->call.in = on_host->call.out = NULL;
    const collective *call = &asked->call;
    if (collective_is_message(call)) add_answer(self, device->comm);
    bool has_own_sizes = collective_is_varied(call) &&
                         call->signature.kind != COLLECTIVE_ALLGATHER &&
                         call->signature.kind != COLLECTIVE_REDUCE_SCATTER;
    return has_own_sizes ? add_sizes(self, device->comm) : DDP_OK;
}

ddp_status leg_deliver(const leg *self, const attachment *device, gpu_stream stream) {
    if (!self->is_staged) return DDP_OK;
    const ddp_work *on_host = &self->work[0];
    const buffer out = output_of(&self->asked.call, device->comm);
    buffer staged = output_of(&on_host->submitted.call, device->comm);
    if (self->asked.call.signature.kind == COLLECTIVE_RECEIVE)
        staged.whole.bytes = on_host->transfer.receipt.bytes;
    return copy_blocks(device->gpu, &out, &staged, stream);
}

void leg_free_locked(leg *self, const attachment *device, bool is_idle) {
    pool *storage = &device->comm->context->pool;
    pool_give(storage, self->asked.storage);
    pool_give(storage, self->table);
    if (is_idle) pinned_give(device->gpu, self->staging);
}
