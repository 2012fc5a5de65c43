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

static size_t in_bytes(const collective *call, const ddp_comm *comm) {
    return collective_uses_in(call, comm->rank) ? collective_in_bytes(call, comm->size) : 0;
}

static size_t out_bytes(const collective *call, const ddp_comm *comm) {
    return collective_uses_out(call, comm->rank) ? collective_out_bytes(call, comm->size) : 0;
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
    size_t read = in_bytes(call, comm);
    size_t written = out_bytes(call, comm);
    ddp_status status = gpu_check_stream(asked->device, asked->stream, function);
    if (status == DDP_OK) status = gpu_check_memory(asked->device, call->in, read, function, "in");
    if (status == DDP_OK && (call->out != call->in || written > read))
        status = gpu_check_memory(asked->device, call->out, written, function, "out");
    return status;
}

static ddp_status stage(leg *self, const attachment *device) {
    const collective *call = &self->asked.call;
    size_t bytes = in_bytes(call, device->comm);
    self->out_offset = size_round_up(bytes, CACHE_LINE);
    ddp_status status = pinned_take(device->gpu, self->out_offset + out_bytes(call, device->comm),
                                    (void **)&self->staging);
    if (status != DDP_OK) return status;
    self->work[0].submitted.call.in = self->staging;
    self->work[0].submitted.call.out = self->staging + self->out_offset;
    if (bytes == 0) return DDP_OK;
    return gpu_copy(device->gpu, self->staging, call->in, bytes, self->asked.stream);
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
        size_t sent = self->sizes[comm->size + from];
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
    self->sizes = context_take_storage(comm->context, 2 * (size_t)comm->size * sizeof *self->sizes);
    if (!self->sizes) return status_fail_errno(ENOMEM, "Cannot copy the counts");
    for (int to = 0; to < comm->size; to++) {
        bool is_sent = collective_sends(call, comm->rank) && collective_receives(call, to);
        self->sizes[to] = is_sent ? collective_outgoing(call, to).bytes : 0;
    }
    collective *exchange = &add_second(self, comm)->call;
    const signature sizes = {
        .kind = COLLECTIVE_ALLTOALL, .dtype = DDP_INT64, .flags = SIGNATURE_DEVICE, .count = 1};
    collective_init(exchange, sizes, self->sizes, self->sizes + comm->size);
    collective_set_purpose(exchange, "comparison of the counts of %s",
                           signature_name(&call->signature));
    self->work[1].on_success = compare_sizes;
    return DDP_OK;
}

ddp_status leg_prepare(leg *self, attachment *device, const submission *asked) {
    submission_copy(&self->asked, asked);
    self->is_staged = is_staged(device, asked);
    self->staging = NULL;
    self->sizes = NULL;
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
    const collective *call = &self->asked.call;
    if (!self->is_staged) return DDP_OK;
    span whole = {0, out_bytes(call, device->comm)};
    if (call->signature.kind == COLLECTIVE_RECEIVE)
        whole.bytes = self->work[0].transfer.receipt.bytes;
    const span *blocks = call->out_blocks ? call->out_blocks : &whole;
    ddp_status status = DDP_OK;
    for (int i = 0; status == DDP_OK && i < (call->out_blocks ? device->comm->size : 1); i++) {
        if (blocks[i].bytes == 0) continue;
        status = gpu_copy(device->gpu, (char *)call->out + blocks[i].offset,
                          self->staging + self->out_offset + blocks[i].offset, blocks[i].bytes,
                          stream);
    }
    return status;
}

void leg_free_locked(leg *self, const attachment *device, bool is_idle) {
    pool *storage = &device->comm->context->pool;
    pool_give(storage, self->asked.storage);
    pool_give(storage, self->sizes);
    if (is_idle) pinned_give(device->gpu, self->staging);
}
